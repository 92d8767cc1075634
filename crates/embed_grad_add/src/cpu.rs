use backfuse_cpu::{
    Matrix, MatrixMut, parallel,
    simd::{self, Kernel, Simd, Stores, Vectors},
};
use backfuse_elementwise::Key;
use backfuse_tensor::{Context, DType, Error, Result, Tensor};

use crate::LOOKUP;

/// Rows lie far apart, so each is asked for this many tokens early.
const TOKENS_AHEAD: usize = 2;

pub fn lookup(table: &Tensor, ids: &Tensor, out: &Tensor) -> Result<()> {
    let (rows, ids, mut writer) = (table.read()?, ids.read()?, out.write()?);
    let limit = table.shape()[0];
    if let Some(row) = (0..out.shape()[0]).find(|&row| !(0..limit as i64).contains(&ids.index(row))) {
        return Err(Error::Index { op: LOOKUP, row, value: ids.index(row), limit });
    }
    let (table, bands) = (rows.matrix(), writer.matrix().bands(parallel::rows_per_task(out.shape()[1])));
    parallel::for_each(parallel::workers(out.numel()), bands, |(first, mut band)| {
        for index in 0..band.rows() {
            band.row(index).bytes_mut().copy_from_slice(table.row(ids.index(first + index) as usize).bytes());
        }
    });
    Ok(())
}

pub fn grad_add(ctx: &Context, main_grad: &Tensor, keys: &Tensor, out_grad: &Tensor) -> Result<()> {
    let (keys, [vocabulary, width]) = (keys.read()?, [0, 1].map(|axis| main_grad.shape()[axis]));
    let up_to = |keys: &[i64], end: usize| keys.partition_point(|&key| Key(key).id() < end);
    let mut keys = &keys.elements()[..up_to(keys.elements(), vocabulary)];
    let (workers, usual) = (parallel::workers(2 * out_grad.numel()), parallel::rows_per_task(width));
    let (rows, mut table) = (out_grad.read()?, main_grad.write()?);

    // A task ends where the id changes, so it owns a band of the main gradient.
    let (mut rest, mut first) = (Some(table.matrix()), 0);
    let bands = std::iter::from_fn(|| {
        let end = Key(*keys.get(usual).or(keys.last())?).id() + 1;
        let own = keys.split_off(..up_to(keys, end))?;
        let (band, later) = rest.take()?.split_rows(end - first);
        rest = Some(later);
        Some((own, std::mem::replace(&mut first, end), band))
    });
    // Threads share a frequent id by its columns.
    let tasks = bands.flat_map(|(keys, first, band)| {
        let (height, shares) =
            (band.rows(), (keys.len() * workers / out_grad.shape()[0] * 2).clamp(1, workers));
        band.tiles(height, width.div_ceil(shares).next_multiple_of(64))
            .map(move |(_, col, tile)| (keys, first, col, tile))
    });
    let scratch = ctx.empty(&[workers, parallel::scratch_len(&[width])], DType::F32)?;
    let row_bytes = main_grad.strides()[0] * main_grad.dtype().size();
    parallel::for_each_with_scratch(
        workers,
        scratch.write()?.elements(),
        tasks,
        |sums, (keys, first, col, tile)| {
            let out_grad = rows.matrix().block(0..rows.matrix().rows, col..col + tile.cols());
            simd::run(Stores::Cached, Task { keys, first, tile, row_bytes, out_grad, sums });
        },
    );
    Ok(())
}

struct Task<'a> {
    keys: &'a [i64],
    /// The id of `tile`'s first row.
    first: usize,
    tile: MatrixMut<'a>,
    row_bytes: usize,
    out_grad: Matrix<'a>,
    sums: &'a mut [f32],
}

impl Kernel for Task<'_> {
    #[inline(always)]
    fn run<S: Simd>(mut self, vectors: Vectors<S>) {
        let key = |at: usize| Key(self.keys[at.min(self.keys.len() - 1)]);
        for at in 0..self.keys.len() {
            let (id, coming) = (key(at).id(), key(at + TOKENS_AHEAD));
            let opens = at == 0 || key(at - 1).id() != id;
            let closes = at + 1 == self.keys.len() || key(at + 1).id() != id;
            let [addend, coming_addend] = [key(at), coming].map(|key| self.out_grad.row(key.position()));
            let mut total = self.tile.row(id - self.first);
            vectors.blocks(
                self.out_grad.cols,
                #[inline(always)]
                |block| {
                    block.prefetch(coming_addend, 0);
                    block.prefetch(total.read(), (coming.id() - id) * self.row_bytes);
                    let sum = block.load(addend)
                        + if opens { block.load(total.read()) } else { block.load(&*self.sums) };
                    if closes { block.store(&mut total, sum) } else { block.keep(self.sums, sum) }
                },
            );
        }
    }
}
