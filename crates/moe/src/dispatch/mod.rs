//! Sorting tokens by expert, and back. Each token has `top_k` *slots*, and each slot becomes one sorted row.

mod ascend;
mod cpu;
pub(crate) mod cuda;

use backfuse_aclnn::Queue;
use backfuse_elementwise::{as_matrix, contiguous, sort_ids};
use backfuse_tensor::{Backend, Check, Context, DType, Dims, Result, SavedTensor, Tensor, dims};

const UNPERMUTE: &str = "unpermute";

/// Where each token's rows lie once they are sorted by expert. An expert's rows keep their tokens' order.
#[derive(Clone, Debug)]
pub struct Dispatch {
    /// `[experts]`: just past each expert's last row, as i32, for a grouped matmul.
    pub offsets: Tensor,
    /// `[rows]`: each row's expert, as i32, to look up a bias with.
    pub experts: Tensor,
    /// Private, because kernels trust them. `keys` has each row's slot, and `rows` each slot's row.
    keys: Tensor,
    rows: Tensor,
}

/// One launch. Tokens are `[tokens, width]` and sorted rows `[tokens * top_k, width]`, both dense and aligned.
struct Pass<'a> {
    dispatch: &'a Dispatch,
    /// Contiguous, with one for each slot. Without them, each is 1.
    weights: Option<Tensor>,
    from: Tensor,
    to: Option<Tensor>,
    /// When tokens are spread: other sorted rows, and for each slot its row's product with its token.
    dots: Option<[Tensor; 2]>,
}

/// What [`unpermute_backward`] needs.
pub struct Saved {
    dispatch: Dispatch,
    weights: SavedTensor,
    /// If the weights need a gradient.
    rows: Option<SavedTensor>,
    needs_rows: bool,
    shape: Dims,
    dtype: DType,
}

impl Dispatch {
    /// From the `chosen` experts `[.., top_k]` of each token, which are integers below `experts`.
    pub fn new(chosen: &Tensor, experts: usize) -> Result<Dispatch> {
        let ctx = Context::current(chosen.device())?;
        let check = ctx.begin("dispatch", chosen);
        check.require(
            check.last_axis("chosen", chosen)?.1 > 0,
            "chosen",
            chosen,
            "an expert for each token",
        )?;
        check.option((1..=1 << 16).contains(&experts), "experts", experts, "a number from 1 to 65536")?;
        let keys = sort_ids(&ctx, check.op(), chosen, experts, None)?;
        let integers = |shape: &[usize]| ctx.empty(shape, DType::I32);
        let (offsets, rows) = (integers(&[experts])?, integers(chosen.shape())?);
        let dispatch = Dispatch { offsets, experts: integers(keys.shape())?, keys, rows };
        match ctx.backend() {
            Backend::Cpu => cpu::index(&dispatch)?,
            Backend::Cuda(stream) => cuda::index(stream, &dispatch)?,
            Backend::Ascend(stream) => ascend::index(Queue::new(&ctx, stream), &dispatch)?,
        }
        Ok(dispatch)
    }

    fn top_k(&self) -> usize {
        self.rows.shape()[self.rows.rank() - 1]
    }

    /// `[.., width]`, with the axes that the tokens came in.
    fn token_shape(&self, width: usize) -> Dims {
        let mut shape = dims(self.rows.shape());
        shape[self.rows.rank() - 1] = width;
        shape
    }

    /// Requires a row for each token or, if `sorted`, for each slot.
    fn check(&self, check: &Check, name: &'static str, tensor: &Tensor, sorted: bool) -> Result<()> {
        check.float(name, tensor)?;
        check.dtype("dispatch", &self.rows, DType::I32)?;
        let (_, width) = check.last_axis(name, tensor)?;
        let shape = if sorted { dims(&[self.keys.numel(), width]) } else { self.token_shape(width) };
        check.shape(name, tensor, &shape)
    }

    fn spread(
        &self,
        ctx: &Context,
        tokens: &Tensor,
        weights: Option<&Tensor>,
        wanted: bool,
        dots: Option<[Tensor; 2]>,
    ) -> Result<Option<Tensor>> {
        let from = as_matrix(ctx, tokens, ctx.pack_len(tokens))?;
        let to =
            wanted.then(|| ctx.empty(&[self.keys.numel(), from.shape()[1]], from.dtype())).transpose()?;
        let weights = weights.map(|weights| contiguous(ctx, weights)).transpose()?;
        let pass = Pass { dispatch: self, weights, from, to, dots };
        match ctx.backend() {
            Backend::Cpu => cpu::spread(ctx, &pass)?,
            Backend::Cuda(stream) => cuda::spread(stream, &pass)?,
            Backend::Ascend(stream) => ascend::spread(Queue::new(ctx, stream), &pass)?,
        }
        Ok(pass.to)
    }

    fn combine(&self, ctx: &Context, rows: &Tensor, weights: Option<&Tensor>) -> Result<Tensor> {
        let out = ctx.empty(&self.token_shape(rows.shape()[1]), rows.dtype())?;
        let (from, to) = (as_matrix(ctx, rows, ctx.pack_len(rows))?, Some(as_matrix(ctx, &out, 1)?));
        let weights = weights.map(|weights| contiguous(ctx, weights)).transpose()?;
        let pass = Pass { dispatch: self, weights, from, to, dots: None };
        match ctx.backend() {
            Backend::Cpu => cpu::combine(&pass)?,
            Backend::Cuda(stream) => cuda::combine(stream, &pass)?,
            Backend::Ascend(stream) => ascend::combine(Queue::new(ctx, stream), &pass)?,
        }
        Ok(out)
    }
}

/// A copy of each token of `x [.., width]` for each of its experts, sorted by expert: `[rows, width]`.
pub fn permute(ctx: &Context, x: &Tensor, dispatch: &Dispatch) -> Result<Tensor> {
    let check = ctx.begin("permute", x);
    dispatch.check(&check, "x", x, false)?;
    Ok(dispatch.spread(ctx, x, None, true, None)?.expect("it was asked for"))
}

/// The gradient of [`permute`]'s input.
pub fn permute_backward(ctx: &Context, dispatch: &Dispatch, upstream: &Tensor) -> Result<Tensor> {
    let check = ctx.begin("permute_backward", upstream);
    dispatch.check(&check, "upstream", upstream, true)?;
    dispatch.combine(ctx, upstream, None)
}

/// For each token, its sorted `rows [rows, width]` times its `weights [.., top_k]`, summed in f32: `[.., width]`.
/// The weights have any float dtype. `needs` says which gradients are wanted.
pub fn unpermute(
    ctx: &Context,
    rows: &Tensor,
    weights: &Tensor,
    dispatch: &Dispatch,
    needs: [bool; 2],
) -> Result<(Tensor, Saved)> {
    let check = ctx.begin(UNPERMUTE, rows);
    dispatch.check(&check, "rows", rows, true)?;
    check.float("weights", weights)?;
    check.shape("weights", weights, dispatch.rows.shape())?;
    let out = dispatch.combine(ctx, rows, Some(weights))?;
    let saved = Saved {
        dispatch: dispatch.clone(),
        weights: weights.save(),
        rows: needs[1].then(|| rows.save()),
        needs_rows: needs[0],
        shape: dims(out.shape()),
        dtype: out.dtype(),
    };
    Ok((out, saved))
}

impl Saved {
    /// Fails if [`unpermute_backward`] would refuse.
    pub fn check(&self) -> Result<()> {
        self.rows.iter().chain([&self.weights]).try_for_each(|saved| saved.check(UNPERMUTE))
    }
}

/// The gradients that [`unpermute`] was told are wanted.
pub fn unpermute_backward(ctx: &Context, saved: &Saved, upstream: &Tensor) -> Result<[Option<Tensor>; 2]> {
    let (check, weights) = (ctx.begin("unpermute_backward", upstream), saved.weights.get(ctx, UNPERMUTE)?);
    check.shape("upstream", upstream, &saved.shape)?;
    check.dtype("upstream", upstream, saved.dtype)?;
    let with_room = |rows: &SavedTensor| {
        Ok([as_matrix(ctx, &rows.get(ctx, UNPERMUTE)?, ctx.pack_len(upstream))?, ctx.empty_like(&weights)?])
    };
    let dots = saved.rows.as_ref().map(with_room).transpose()?;
    let grad_rows = saved.dispatch.spread(ctx, upstream, Some(&weights), saved.needs_rows, dots.clone())?;
    Ok([grad_rows, dots.map(|[_, grad_weights]| grad_weights)])
}
