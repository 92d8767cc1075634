//! Scaled dot-product attention with grouped queries, in tiles, so that no matrix of scores ever exists.
//!
//! Forward saves one log-sum-exp for each query, from which backward recomputes the probabilities. Results
//! are laid out token by token, so merging the heads afterwards needs no copy.

mod ascend;
mod cpu;
mod cuda;
pub mod reference;

#[doc(hidden)]
pub use cuda::programs as cuda_programs;

use backfuse_aclnn::Queue;
use backfuse_elementwise::{aligned_rows, fill};
use backfuse_tensor::{Backend, Context, DType, Result, SavedTensor, Tensor};

const OP: &str = "sdpa";
const AXES: &str = "[batch, heads, tokens, size]";

/// The largest head size.
pub const MAX_HEAD_SIZE: usize = 256;

/// Which keys a query sees. The two causal forms differ only if there are more or fewer keys than queries.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Causal {
    /// All of them.
    #[default]
    No,
    /// Query `i` sees keys up to `i`, as with PyTorch's `is_causal`.
    TopLeft,
    /// The last query sees the last key, as in FlashAttention and cached decoding.
    BottomRight,
}

/// The options of attention.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Options {
    /// Which keys a query sees. A query that sees none gives zeros.
    pub causal: Causal,
    /// Multiplies the scores. The default is `1 / sqrt(size)`.
    pub scale: Option<f32>,
}

impl Options {
    /// Query `i` sees key `j` if `j <= i + reach`.
    pub fn reach(&self, queries: usize, keys: usize) -> isize {
        match self.causal {
            Causal::No => keys as isize,
            Causal::TopLeft => 0,
            Causal::BottomRight => keys as isize - queries as isize,
        }
    }

    /// What the scores of heads of `size` are multiplied by.
    pub fn scale_for(&self, size: usize) -> f32 {
        self.scale.unwrap_or((size as f64).sqrt().recip() as f32)
    }
}

/// What [`backward`] needs.
pub struct Saved {
    /// q, k, v and the output.
    tensors: [SavedTensor; 4],
    /// `[batch, heads, queries]`, in base 2; infinite for a query that sees no key. An NPU keeps the vendor's form.
    log_sums: Tensor,
    options: Options,
    needs: [bool; 3],
}

/// Attention of `q [batch, heads, queries, size]` over `k` and `v`, both `[batch, key_heads, keys, size]`.
/// Each run of `heads / key_heads` query heads shares a key head. `needs` says which gradients are wanted.
pub fn forward(
    ctx: &Context,
    [q, k, v]: [&Tensor; 3],
    options: Options,
    needs: [bool; 3],
) -> Result<(Tensor, Saved)> {
    let check = ctx.begin(OP, q);
    check.float("q", q)?;
    let ([batch, heads, queries, size], [_, key_heads, keys, _]) =
        (check.axes("q", q, AXES)?, check.axes("k", k, AXES)?);
    check.require(size <= MAX_HEAD_SIZE, "q", q, format_args!("a head size of at most {MAX_HEAD_SIZE}"))?;
    check.require(queries < 1 << 30, "q", q, "fewer than 2^30 tokens")?;
    check.require(keys < 1 << 30, "k", k, "fewer than 2^30 tokens")?;
    check.dtype("k", k, q.dtype())?;
    check.shape("k", k, &[batch, key_heads, keys, size])?;
    check.require(
        heads.is_multiple_of(key_heads),
        "k",
        k,
        format_args!("a number of heads that divides {heads}"),
    )?;
    check.like("v", v, k)?;
    options
        .scale
        .iter()
        .try_for_each(|scale| check.option(scale.is_finite(), "scale", scale, "a finite number"))?;

    let problem = Problem::new(ctx, [q, k, v], options)?;
    let statistics: &[_] = match ctx.backend() {
        Backend::Ascend(_) => &ascend::statistics_shape(&problem),
        _ => &[batch, heads, queries],
    };
    let (out, log_sums) = (token_major_like(ctx, q)?, ctx.empty(statistics, DType::F32)?);
    match ctx.backend() {
        _ if problem.is_empty() => fill(ctx, &out, 0.0)?,
        Backend::Cpu => cpu::forward(ctx, &problem, &out, &log_sums)?,
        Backend::Cuda(stream) => cuda::forward(stream, &problem, &out, &log_sums)?,
        Backend::Ascend(stream) => ascend::forward(Queue::new(ctx, stream), &problem, &out, &log_sums)?,
    }
    let saved = Saved { tensors: [q, k, v, &out].map(Tensor::save), log_sums, options, needs };
    Ok((out, saved))
}

impl Saved {
    /// Fails if [`backward`] would refuse.
    pub fn check(&self) -> Result<()> {
        self.tensors.iter().try_for_each(|tensor| tensor.check(OP))
    }
}

/// The gradients of `q`, `k` and `v` that [`forward`] was told are wanted. They repeat bit for bit, on an NPU
/// if it is set to be deterministic.
pub fn backward(ctx: &Context, saved: &Saved, upstream: &Tensor) -> Result<[Option<Tensor>; 3]> {
    let check = ctx.begin("sdpa_backward", upstream);
    let [q, k, v, out] = saved.tensors.each_ref().map(|tensor| tensor.get(ctx, OP));
    let ([q, k, v], out) = ([q?, k?, v?], out?);
    check.like("upstream", upstream, &q)?;
    let problem = Problem::new(ctx, [&q, &k, &v], saved.options)?;
    let grad = |index: usize, like| saved.needs[index].then(|| token_major_like(ctx, like)).transpose();
    let upstream = aligned_rows(ctx, upstream, problem.pack)?;
    let pass = BackwardPass {
        upstream,
        out,
        log_sums: &saved.log_sums,
        grads: [grad(0, &q)?, grad(1, &k)?, grad(2, &v)?],
    };
    match ctx.backend() {
        _ if problem.is_empty() => pass.grads.iter().flatten().try_for_each(|grad| fill(ctx, grad, 0.0))?,
        Backend::Cpu => cpu::backward(ctx, &problem, &pass)?,
        Backend::Cuda(stream) => cuda::backward(ctx, stream, &problem, &pass)?,
        Backend::Ascend(stream) => ascend::backward(Queue::new(ctx, stream), &problem, &pass)?,
    }
    Ok(pass.grads)
}

/// Checked arguments in the layout that kernels want.
struct Problem {
    /// q, k and v, each with a dense last axis that starts at a multiple of `pack`.
    inputs: [Tensor; 3],
    pack: usize,
    batch: usize,
    heads: usize,
    key_heads: usize,
    queries: usize,
    keys: usize,
    size: usize,
    reach: isize,
    scale: f32,
}

struct BackwardPass<'a> {
    upstream: Tensor,
    out: Tensor,
    log_sums: &'a Tensor,
    grads: [Option<Tensor>; 3],
}

impl Problem {
    fn new(ctx: &Context, [q, k, v]: [&Tensor; 3], options: Options) -> Result<Problem> {
        let (pack, queries, keys, size) = (ctx.pack_len(q), q.shape()[2], k.shape()[2], q.shape()[3]);
        Ok(Problem {
            inputs: [aligned_rows(ctx, q, pack)?, aligned_rows(ctx, k, pack)?, aligned_rows(ctx, v, pack)?],
            pack,
            batch: q.shape()[0],
            heads: q.shape()[1],
            key_heads: k.shape()[1],
            queries,
            keys,
            size,
            reach: options.reach(queries, keys),
            scale: options.scale_for(size),
        })
    }

    fn is_empty(&self) -> bool {
        self.inputs.iter().any(|input| input.numel() == 0)
    }

    /// Query heads for each key head.
    fn group(&self) -> usize {
        self.heads / self.key_heads
    }
}

fn token_major_like(ctx: &Context, model: &Tensor) -> Result<Tensor> {
    ctx.empty_like(&model.transpose(1, 2)?)?.transpose(1, 2)
}
