//! Top-k routing.

mod ascend;
mod cpu;
pub(crate) mod cuda;

use backfuse_aclnn::Queue;
use backfuse_elementwise::as_matrix;
use backfuse_tensor::{Backend, Context, DType, Dims, Result, SavedTensor, Tensor, dims};

const OP: &str = "route";

/// A warp holds a token's logits, and each of its lanes one chosen expert.
const MOST_EXPERTS: usize = 2048;
const MOST_CHOSEN: usize = 32;

/// The options of routing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Options {
    /// The experts that each token goes to.
    pub top_k: usize,
    /// Whether their weights add up to 1, rather than being their shares of the softmax over all experts.
    pub renormalise: bool,
}

impl Options {
    /// `top_k` experts, renormalised.
    pub fn top(top_k: usize) -> Options {
        Options { top_k, renormalise: true }
    }
}

/// What [`backward`] needs.
pub struct Saved {
    logits: SavedTensor,
    experts: SavedTensor,
    options: Options,
}

/// One launch over matrices with a dense row for each token.
struct Pass {
    logits: Tensor,
    options: Options,
    /// In backward.
    upstream: Option<Tensor>,
    /// The weights in forward, and the logits' gradient in backward.
    out: Tensor,
    /// Written by forward, and read by backward.
    experts: Tensor,
}

/// For `logits [.., experts]`: the weights `[.., top_k]` in their dtype, and the chosen experts as i32, best first.
/// The softmax is in f32. A tie goes to the lower expert, and a NaN wins, so that it shows in the weights.
pub fn forward(ctx: &Context, logits: &Tensor, options: Options) -> Result<([Tensor; 2], Saved)> {
    let check = ctx.begin(OP, logits);
    check.float("logits", logits)?;
    let (_, experts) = check.last_axis("logits", logits)?;
    check.require(
        experts <= MOST_EXPERTS,
        "logits",
        logits,
        format_args!("at most {MOST_EXPERTS} experts"),
    )?;
    let most = experts.min(MOST_CHOSEN);
    check.option(
        (1..=most).contains(&options.top_k),
        "top_k",
        options.top_k,
        format_args!("a number from 1 to {most}"),
    )?;
    let shape = chosen_shape(logits, options);
    let (weights, chosen) = (ctx.empty(&shape, logits.dtype())?, ctx.empty(&shape, DType::I32)?);
    let (out, experts) = (weights.clone(), chosen.clone());
    Pass { logits: as_matrix(ctx, logits, 1)?, options, upstream: None, out, experts }.run(ctx)?;
    let saved = Saved { logits: logits.save(), experts: chosen.save(), options };
    Ok(([weights, chosen], saved))
}

impl Saved {
    /// Fails if [`backward`] would refuse.
    pub fn check(&self) -> Result<()> {
        self.logits.check(OP).and(self.experts.check(OP))
    }
}

/// The logits' gradient, from that of the weights.
pub fn backward(ctx: &Context, saved: &Saved, upstream: &Tensor) -> Result<Tensor> {
    let (check, logits) = (ctx.begin("route_backward", upstream), saved.logits.get(ctx, OP)?);
    check.shape("upstream", upstream, &chosen_shape(&logits, saved.options))?;
    check.dtype("upstream", upstream, logits.dtype())?;
    let (out, upstream) = (ctx.empty_like(&logits)?, Some(as_matrix(ctx, upstream, 1)?));
    let pass = Pass {
        logits: as_matrix(ctx, &logits, 1)?,
        options: saved.options,
        upstream,
        out,
        experts: saved.experts.get(ctx, OP)?,
    };
    pass.run(ctx).map(|()| pass.out)
}

fn chosen_shape(logits: &Tensor, options: Options) -> Dims {
    let mut shape = dims(logits.shape());
    shape[logits.rank() - 1] = options.top_k;
    shape
}

impl Pass {
    fn run(&self, ctx: &Context) -> Result<()> {
        match ctx.backend() {
            Backend::Cpu => cpu::run(self),
            Backend::Cuda(stream) => cuda::run(stream, self),
            Backend::Ascend(stream) => ascend::run(Queue::new(ctx, stream), self),
        }
    }
}
