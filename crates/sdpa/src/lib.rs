//! Scaled dot-product attention with grouped queries, in tiles, so that no matrix of scores ever exists.
//!
//! Forward saves the statistics of each query's softmax, from which backward recomputes the probabilities. Results
//! are laid out token by token, so merging the heads afterwards needs no copy.
//!
//! ```
//! use backfuse_sdpa::{Causal, Options, backward, forward};
//! use backfuse_tensor::{Context, Device::Cpu, Tensor};
//!
//! let ctx = Context::current(Cpu)?;
//! // With equal scores, each query takes the mean of the values that it sees.
//! let zeros = Tensor::from_slice(&[0.0f32, 0.0], &[1, 1, 2, 1], Cpu)?;
//! let v = Tensor::from_slice(&[2.0f32, 4.0], &[1, 1, 2, 1], Cpu)?;
//! let options = Options { causal: Causal::TopLeft, ..Options::default() };
//! let (out, saved) = forward(&ctx, [&zeros, &zeros, &v], options, [false, false, true])?;
//! assert_eq!(out.to_f32_vec()?, [2.0, 3.0]);
//!
//! let upstream = Tensor::from_slice(&[1.0f32, 10.0], &[1, 1, 2, 1], Cpu)?;
//! let [_, _, grad_v] = backward(&ctx, &saved, &upstream)?;
//! assert!((grad_v.unwrap().narrow(2, 0, 1)?.item()? - 6.0).abs() < 1e-4);
//! # Ok::<(), backfuse_tensor::Error>(())
//! ```

mod ascend;
mod cpu;
mod cuda;
mod dropout;
mod options;
mod problem;
pub mod reference;
mod sequences;

#[doc(hidden)]
pub use cuda::programs as cuda_programs;
pub use options::{Causal, Dropout, Masking, Options, Window};
pub use sequences::Sequences;

use backfuse_aclnn::Queue;
use backfuse_tensor::{Backend, Check, Context, DType, Result, SavedTensor, Tensor, broadcast_shapes};
use problem::{BackwardPass, Problem, Sequence, readable};

const OP: &str = "sdpa";
const AXES: &str = "[batch, heads, tokens, size]";
const TOKEN_LIMIT: usize = 1 << 30;
const MAX_HEAD_SIZE: usize = 256;

/// What [`backward`] needs.
pub struct Saved {
    /// q, k, v and the output.
    tensors: [SavedTensor; 4],
    /// The mask and the seed's offset.
    masking: [Option<SavedTensor>; 2],
    sequences: Option<Sequences>,
    /// In a form that is each device's own.
    statistics: Tensor,
    options: Options,
    needs: [bool; 3],
}

/// Attention of `q [batch, heads, queries, size]` over `k [batch, key_heads, keys, size]` and
/// `v [batch, key_heads, keys, value_size]`. Each run of `heads / key_heads` query heads shares a key head. `needs`
/// says which gradients are wanted.
pub fn forward(
    ctx: &Context,
    inputs: [&Tensor; 3],
    options: Options,
    needs: [bool; 3],
) -> Result<(Tensor, Saved)> {
    forward_with(ctx, inputs, Masking::default(), options, needs)
}

/// As [`forward`], with a mask or packed sequences.
pub fn forward_with(
    ctx: &Context,
    inputs @ [q, k, v]: [&Tensor; 3],
    masking: Masking<'_>,
    options: Options,
    needs: [bool; 3],
) -> Result<(Tensor, Saved)> {
    let check = ctx.begin(OP, q);
    check_masking(&check, inputs, check_inputs(&check, inputs)?, masking)?;
    options.check(&check)?;

    let problem = Problem::new(ctx, inputs, masking, options)?;
    let [out, written] = problem.result(ctx, q, problem.value_size, problem.queries)?;
    let statistics = match ctx.backend() {
        _ if problem.is_empty() => ctx.empty(&[0], DType::F32),
        Backend::Cpu => cpu::forward(ctx, &problem, &written),
        Backend::Cuda(stream) => cuda::forward(ctx, stream, &problem, &written),
        Backend::Ascend(stream) => ascend::forward(ctx, Queue::new(ctx, stream), &problem, &written),
    }?;
    let (tensors, sequences) = ([q, k, v, &out].map(Tensor::save), masking.sequences.cloned());
    let masking = [masking.mask, masking.seed_offset].map(|tensor| tensor.map(Tensor::save));
    Ok((out, Saved { tensors, masking, sequences, statistics, options, needs }))
}

/// Returns the shape of the scores.
fn check_inputs(check: &Check, [q, k, v]: [&Tensor; 3]) -> Result<[usize; 4]> {
    check.float("q", q)?;
    let [batch, heads, queries, size] = check.axes("q", q, AXES)?;
    let ([_, key_heads, keys, _], [.., value_size]) =
        (check.axes("k", k, AXES)?, check.axes::<4>("v", v, AXES)?);
    for (name, input) in [("q", q), ("k", k), ("v", v)] {
        let fits = input.shape()[3] <= MAX_HEAD_SIZE;
        check.dtype(name, input, q.dtype())?;
        check.require(fits, name, input, format_args!("a head size of at most {MAX_HEAD_SIZE}"))?;
        check.require(input.shape()[2] < TOKEN_LIMIT, name, input, "fewer than 2^30 tokens")?;
    }
    // The CPU keeps a record for each.
    check.require(batch < 1 << 24, "q", q, "a batch below 2^24")?;
    check.require(size > 0 || value_size == 0, "q", q, "a head size of at least 1")?;
    check.shape("k", k, &[batch, key_heads, keys, size])?;
    check.require(
        heads.is_multiple_of(key_heads),
        "k",
        k,
        format_args!("a number of heads that divides {heads}"),
    )?;
    check.shape("v", v, &[batch, key_heads, keys, value_size])?;
    Ok([batch, heads, queries, keys])
}

fn check_masking(
    check: &Check,
    [q, k, _]: [&Tensor; 3],
    scores: [usize; 4],
    masking: Masking<'_>,
) -> Result<()> {
    if let Some(mask) = masking.mask {
        let fits = broadcast_shapes(mask.shape(), &scores).as_deref() == Some(&scores);
        check.require(!mask.dtype().is_integer(), "mask", mask, "bool, f32, bf16 or f16")?;
        check.require(fits, "mask", mask, format_args!("a shape that broadcasts to {scores:?}"))?;
    }
    if let Some(offset) = masking.seed_offset {
        check.require(
            offset.numel() == 1 && offset.dtype() == DType::I64,
            "seed_offset",
            offset,
            "one i64",
        )?;
    }
    if let Some(Sequences { table, ends: [queries, keys], .. }) = masking.sequences {
        check.dtype("sequences", table, DType::I32)?;
        check.require(scores[0] == 1, "q", q, "a batch of 1, which the sequences split")?;
        check.require(*queries <= scores[2], "q", q, format_args!("the sequences' {queries} tokens"))?;
        check.require(*keys <= scores[3], "k", k, format_args!("the sequences' {keys} tokens"))?;
    }
    Ok(())
}

impl Saved {
    /// Fails if [`backward`] would refuse.
    pub fn check(&self) -> Result<()> {
        self.tensors.iter().chain(self.masking.iter().flatten()).try_for_each(|tensor| tensor.check(OP))
    }
}

/// The gradients of `q`, `k` and `v` that [`forward`] was told are wanted. On an accelerator they repeat bit for
/// bit only if the options or the device are set to be deterministic.
pub fn backward(ctx: &Context, saved: &Saved, upstream: &Tensor) -> Result<[Option<Tensor>; 3]> {
    let check = ctx.begin("sdpa_backward", upstream);
    let [q, k, v, out] = saved.tensors.each_ref().map(|tensor| tensor.get(ctx, OP));
    let (inputs, out) = ([q?, k?, v?], out?);
    let get = |index: usize| saved.masking[index].as_ref().map(|tensor| tensor.get(ctx, OP)).transpose();
    let (mask, seed_offset) = (get(0)?, get(1)?);
    check.like("upstream", upstream, &out)?;
    let masking = Masking {
        mask: mask.as_ref(),
        sequences: saved.sequences.as_ref(),
        seed_offset: seed_offset.as_ref(),
    };
    let problem = Problem::new(ctx, inputs.each_ref(), masking, saved.options)?;
    let grad = |which: usize| {
        let shape = problem.inputs[which].shape();
        saved.needs[which].then(|| problem.result(ctx, &inputs[which], shape[3], shape[2])).transpose()
    };
    let grads = [grad(0)?, grad(1)?, grad(2)?];
    let pass = BackwardPass {
        upstream: readable(ctx, upstream, problem.queries)?,
        out: out.narrow(2, 0, problem.queries)?,
        statistics: &saved.statistics,
        grads: grads.each_ref().map(|grad| grad.as_ref().map(|[_, written]| written.clone())),
    };
    match ctx.backend() {
        _ if problem.is_empty() => {}
        Backend::Cpu => cpu::backward(ctx, &problem, &pass)?,
        Backend::Cuda(stream) => cuda::backward(ctx, stream, &problem, &pass)?,
        Backend::Ascend(stream) => {
            if problem.deterministic {
                stream.npu().set_deterministic(true)?;
            }
            ascend::backward(Queue::new(ctx, stream), &problem, &pass)?;
        }
    }
    Ok(grads.map(|grad| grad.map(|[whole, _]| whole)))
}
