use backfuse_cpu::{
    Floats, FloatsMut,
    parallel::{self, TASK_ELEMENTS},
    simd::{self, Kernel, Simd, Stores, Vectors},
};
use backfuse_tensor::{Result, Tensor};

use super::Pass;

/// The column sums that are kept at once, so that the input is read in runs.
const COLUMNS: usize = 1024;

pub(super) fn run(pass: Pass, input: &Tensor, sums: &Tensor) -> Result<()> {
    let (workers, input, mut sums) = (parallel::workers(input.numel()), input.read()?, sums.write()?);
    let per_task = (TASK_ELEMENTS / pass.len.min(pass.chunk)).max(pass.inner.min(COLUMNS));
    parallel::for_each(workers, sums.floats().chunks(per_task).enumerate(), |(task, sums)| {
        simd::run(Stores::Cached, Task { pass, input: input.floats(), first: task * per_task, sums });
    });
    Ok(())
}

struct Task<'a> {
    pass: Pass,
    input: Floats<'a>,
    /// The position of `sums` among all sums.
    first: usize,
    sums: FloatsMut<'a>,
}

impl Kernel for Task<'_> {
    #[inline(always)]
    fn run<S: Simd>(mut self, vectors: Vectors<S>) {
        let Pass { len, inner, chunk, square, factor, .. } = self.pass;
        let (count, parts, mut done) = (self.sums.read().count(), self.pass.parts(), 0);
        while done < count {
            let (part, col) = ((self.first + done) / inner, (self.first + done) % inner);
            let skipped = part % parts * chunk;
            let terms = chunk.min(len - skipped);
            let input = self.input.skip((part / parts * len + skipped) * inner + col);
            if inner == 1 {
                let mut total = vectors.splat(0.0);
                vectors.blocks(
                    terms,
                    #[inline(always)]
                    |block| {
                        let value = block.load(input);
                        total += if square { value * value } else { value };
                    },
                );
                self.sums.set(done, total.sum() * factor);
                done += 1;
                continue;
            }
            let width = (inner - col).min(count - done).min(COLUMNS);
            let mut totals = [0.0; COLUMNS];
            for row in (0..terms).map(|term| input.skip(term * inner)) {
                vectors.blocks(
                    width,
                    #[inline(always)]
                    |block| {
                        let value = block.load(row);
                        let total = block.load(&totals[..]) + if square { value * value } else { value };
                        block.keep(&mut totals, total);
                    },
                );
            }
            vectors.convert((&totals[..width]).into(), factor, &mut self.sums.slice(done..done + width));
            done += width;
        }
    }
}
