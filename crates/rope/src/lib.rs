//! Rotary position embedding, alone or fused with an RMSNorm of each head.
//!
//! ```
//! use backfuse_rope::{Options, Tables, backward, forward};
//! use backfuse_tensor::{Context, Device::Cpu, Tensor};
//!
//! let ctx = Context::current(Cpu)?;
//! let head = Tensor::from_slice(&[1.0f32, 0.0], &[1, 1, 1, 2], Cpu)?;
//! // At position 1, the first pair turns by one radian.
//! let tables = Tables::new(1..2, 2, 1e4, Cpu)?;
//! let needs = [true, false, false, false];
//! let ([q, _k], saved) = forward(&ctx, [&head, &head], None, &tables, Options::default(), needs)?;
//! assert!((q.narrow(3, 1, 1)?.item()? - 1f32.sin()).abs() < 1e-4);
//!
//! // Backward turns the other way.
//! let [grad_q, ..] = backward(&ctx, &saved, [Some(&q), None], [false; 2])?;
//! assert!((grad_q.unwrap().narrow(3, 0, 1)?.item()? - 1.0).abs() < 1e-4);
//! # Ok::<(), backfuse_tensor::Error>(())
//! ```

mod ascend;
mod cpu;
mod cuda;
mod frequencies;
pub mod packed;
mod plan;
pub mod reference;
mod tables;

#[doc(hidden)]
pub use cuda::programs as cuda_programs;
pub use frequencies::{Frequencies, Scaling, Yarn};
pub use tables::{Sections, Tables};

use backfuse_aclnn::Queue;
use backfuse_elementwise::sum_to;
use backfuse_norm::parts::{Formula, Kind};
use backfuse_tensor::{Backend, Context, Result, SavedTensor, Tensor};

use crate::plan::{Plan, Request, Turn};

/// Which elements of a head turn together, among the first `rotary`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Pairing {
    /// `i` and `i + rotary / 2`, as in Llama, Mistral, Qwen and Gemma.
    #[default]
    Half,
    /// `2i` and `2i + 1`, as in Llama 4 and GLM-4.
    Interleaved,
}

/// The options of RoPE.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Options {
    /// Which elements turn together.
    pub pairing: Pairing,
    /// How many elements of a head turn; the rest pass through. The default is the tables' width, or the head's
    /// size if that is less. Tables that hold each value only once, as GPT-OSS's do, need it stated.
    pub rotary: Option<usize>,
    /// Whether q and k are `[batch, tokens, heads, size]` or `[tokens, heads, size]`, rather than
    /// `[batch, heads, tokens, size]`.
    pub tokens_first: bool,
    /// Lets the results take the memory of q and k, so that elements which pass through are not touched at all.
    /// Inputs that have gaps or share memory are still copied, and so are those of a norm, whose backward reads them.
    pub in_place: bool,
}

/// An RMSNorm of each head, before it turns.
#[derive(Clone, Copy, Debug)]
pub struct HeadNorm<'a> {
    /// `[size]` for q and for k, of one float dtype.
    pub weights: [&'a Tensor; 2],
    /// As for any RMSNorm.
    pub options: backfuse_norm::Options,
}

/// What [`backward`] needs.
pub struct Saved {
    plan: Plan,
    tables: [SavedTensor; 2],
    /// With a norm: q, k and their weights.
    inputs: Vec<SavedTensor>,
    needs: [bool; 4],
}

/// Rotates `q` and `k`, which may have different numbers of heads. With a `norm`, it rounds as the two ops would,
/// in one pass. Results lie in memory as the inputs do. `needs` says which gradients are wanted: those of q, k
/// and the norm's weights.
pub fn forward(
    ctx: &Context,
    heads: [&Tensor; 2],
    norm: Option<HeadNorm<'_>>,
    tables: &Tables,
    options: Options,
    needs: [bool; 4],
) -> Result<([Tensor; 2], Saved)> {
    let check = ctx.begin(if norm.is_some() { "rms_norm_rope" } else { "rope" }, heads[0]);
    let mut plan = Plan::new(ctx, &check, heads, tables, options)?;
    if let Some(HeadNorm { weights, options }) = norm {
        check.float("q_weight", weights[0])?;
        check.shape("q_weight", weights[0], &[plan.size])?;
        check.like("k_weight", weights[1], weights[0])?;
        options.check(&check)?;
        plan.norm = Some(Formula::new(Kind::Rms, options, plan.dtype, Some(weights[0].dtype())));
    }
    let angles = plan.angles(ctx, [&tables.cos, &tables.sin])?;
    let may_overwrite = options.in_place && !heads[0].shares_storage(heads[1]);
    let turn = |which: usize| {
        let request = Request {
            input: heads[which],
            upstream: None,
            weight: norm.map(|norm| norm.weights[which]),
            into: None,
            has_out: true,
            sums_weight: false,
            may_overwrite,
        };
        plan.turn(ctx, which, &angles, request)
    };
    let turns = [turn(0)?, turn(1)?];
    run(ctx, &plan, &turns, 1.0)?;
    let [q, k] = turns.map(|turn| plan.output(&turn).transpose().expect("it was asked for"));
    let inputs = norm.iter().flat_map(|norm| heads.iter().chain(&norm.weights)).map(|input| input.save());
    let needs = [needs[0], needs[1], needs[2] && norm.is_some(), needs[3] && norm.is_some()];
    Ok((
        [q?, k?],
        Saved { plan, tables: [tables.cos.save(), tables.sin.save()], inputs: inputs.collect(), needs },
    ))
}

impl Saved {
    /// Fails if [`backward`] would refuse.
    pub fn check(&self) -> Result<()> {
        self.tables.iter().chain(&self.inputs).try_for_each(|saved| saved.check(self.plan.op))
    }
}

/// The gradients that [`forward`] was told are wanted, from those of its results. `None` stands for zero on both
/// sides. The tables get none. An upstream gradient that the caller has `given_up` may be overwritten.
pub fn backward(
    ctx: &Context,
    saved: &Saved,
    upstream: [Option<&Tensor>; 2],
    given_up: [bool; 2],
) -> Result<[Option<Tensor>; 4]> {
    differentiate(ctx, saved, upstream, given_up, [None; 2])
}

/// The gradients of q and k go `into` these tensors where the device's kernel can write there.
fn differentiate(
    ctx: &Context,
    saved: &Saved,
    upstream: [Option<&Tensor>; 2],
    given_up: [bool; 2],
    into: [Option<&Tensor>; 2],
) -> Result<[Option<Tensor>; 4]> {
    let (Saved { plan, needs, .. }, get) = (saved, |tensor: &SavedTensor| tensor.get(ctx, saved.plan.op));
    let (tables, mut turns) = ([get(&saved.tables[0])?, get(&saved.tables[1])?], Vec::new());
    let inputs = saved.inputs.iter().map(get).collect::<Result<Vec<_>>>()?;
    let check = ctx.begin(plan.op, upstream[0].or(upstream[1]).unwrap_or(&tables[0]));
    let angles = plan.angles(ctx, tables.each_ref())?;
    let are_apart = upstream[0].zip(upstream[1]).is_none_or(|(q, k)| !q.shares_storage(k));
    for (which, upstream) in
        upstream.into_iter().enumerate().filter_map(|(which, given)| Some((which, given?)))
    {
        check.shape("upstream", upstream, &plan.shapes[which])?;
        check.dtype("upstream", upstream, plan.dtype)?;
        // Without a norm, backward only turns the upstream gradient the other way.
        let request = Request {
            input: inputs.get(which).unwrap_or(upstream),
            upstream: plan.norm.and(Some(upstream)),
            weight: inputs.get(2 + which),
            into: into[which],
            has_out: needs[which],
            sums_weight: needs[2 + which],
            may_overwrite: given_up[which] && are_apart,
        };
        if request.has_out || request.sums_weight {
            turns.push(plan.turn(ctx, which, &angles, request)?);
        }
    }
    let mut grads = [const { None }; 4];
    for (turn, partial) in turns.iter().zip(run(ctx, plan, &turns, -1.0)?) {
        let total = |partial| sum_to(ctx, &partial, &[plan.size], inputs[2].dtype());
        (grads[turn.which], grads[2 + turn.which]) = (plan.output(turn)?, partial.map(total).transpose()?);
    }
    Ok(grads)
}

/// `direction` multiplies the sine. Returns each turn's partial sums of its weight's gradient, if it wants them.
fn run(ctx: &Context, plan: &Plan, turns: &[Turn], direction: f32) -> Result<Vec<Option<Tensor>>> {
    match ctx.backend() {
        _ if turns.iter().all(|turn| turn.input.numel() == 0) => {
            turns.iter().map(|turn| turn.partial(ctx, 0)).collect()
        }
        Backend::Cpu => turns.iter().map(|turn| cpu::run(ctx, plan, turn, direction)).collect(),
        Backend::Cuda(stream) => cuda::run(ctx, stream, plan, turns, direction),
        Backend::Ascend(stream) => {
            turns.iter().map(|turn| ascend::run(Queue::new(ctx, stream), plan, turn, direction)).collect()
        }
    }
}
