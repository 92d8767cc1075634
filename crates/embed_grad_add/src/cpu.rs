use backfuse_cpu::{
    Matrix, MatrixMut, parallel,
    simd::{self, Kernel, Simd, Stores, Vectors},
};
use backfuse_tensor::{Context, DType, Error, Reader, Result, Tensor};

use crate::{GRAD_ADD, LOOKUP};

fn check_ids(op: &'static str, ids: &Reader<'_>, count: usize, limit: usize) -> Result<()> {
    match (0..count).find(|&row| !(0..limit as i64).contains(&ids.index(row))) {
        Some(row) => Err(Error::Index { op, row, value: ids.index(row), limit }),
        None => Ok(()),
    }
}

pub fn lookup(table: &Tensor, ids: &Tensor, out: &Tensor) -> Result<()> {
    let (rows, ids, mut writer) = (table.read()?, ids.read()?, out.write()?);
    check_ids(LOOKUP, &ids, out.shape()[0], table.shape()[0])?;
    let (table, bands) = (rows.matrix(), writer.matrix().bands(parallel::rows_per_task(out.shape()[1])));
    parallel::for_each(parallel::workers(out.numel()), bands, |(first, mut band)| {
        for index in 0..band.rows() {
            band.row(index).bytes_mut().copy_from_slice(table.row(ids.index(first + index) as usize).bytes());
        }
    });
    Ok(())
}

pub fn grad_add(ctx: &Context, main_grad: &Tensor, ids: &Tensor, out_grad: &Tensor) -> Result<()> {
    let (tokens, width, ids) = (ids.numel(), main_grad.shape()[1], ids.read()?);
    check_ids(GRAD_ADD, &ids, tokens, main_grad.shape()[0])?;
    let key_buffer = ctx.empty(&[tokens], DType::I64)?;
    let mut keys = key_buffer.write()?;
    let keys = keys.elements::<i64>();
    keys.iter_mut().enumerate().for_each(|(token, key)| *key = ids.index(token) << 32 | token as i64);
    keys.sort_unstable();

    // A task ends where the id changes, so it owns a band of the main gradient.
    let (workers, rows, mut table) =
        (parallel::workers(2 * out_grad.numel()), out_grad.read()?, main_grad.write()?);
    let (mut keys, mut rest, mut first) = (&*keys, Some(table.matrix()), 0);
    let tasks = std::iter::from_fn(|| {
        let last = id(*keys.get(parallel::rows_per_task(width)).or(keys.last())?);
        let own = keys.split_off(..keys.partition_point(|&key| id(key) <= last))?;
        let (band, later) = rest.take()?.split_rows(last + 1 - first);
        rest = Some(later);
        Some((own, std::mem::replace(&mut first, last + 1), band))
    });
    let scratch = ctx.empty(&[workers, parallel::scratch_len(&[width])], DType::F32)?;
    parallel::for_each_with_scratch(
        workers,
        scratch.write()?.elements(),
        tasks,
        |sums, (keys, first, band)| {
            simd::run(Stores::Cached, Task { keys, first, band, out_grad: rows.matrix(), sums });
        },
    );
    Ok(())
}

fn id(key: i64) -> usize {
    (key >> 32) as usize
}

struct Task<'a> {
    keys: &'a [i64],
    /// The id of `band`'s first row.
    first: usize,
    band: MatrixMut<'a>,
    out_grad: Matrix<'a>,
    sums: &'a mut [f32],
}

impl Kernel for Task<'_> {
    #[inline(always)]
    fn run<S: Simd>(mut self, vectors: Vectors<S>) {
        for (at, &key) in self.keys.iter().enumerate() {
            let opens = at == 0 || id(self.keys[at - 1]) != id(key);
            let closes = self.keys.get(at + 1).is_none_or(|&next| id(next) != id(key));
            let (addend, mut total) =
                (self.out_grad.row(key as u32 as usize), self.band.row(id(key) - self.first));
            vectors.blocks(
                self.out_grad.cols,
                #[inline(always)]
                |block| {
                    let sum = block.load(addend)
                        + if opens { block.load(total.read()) } else { block.load(&*self.sums) };
                    if closes { block.store(&mut total, sum) } else { block.keep(self.sums, sum) }
                },
            );
        }
    }
}
