//! The loss of `hidden · weightᵀ + bias`, whose logits exist only a chunk of tokens at a time.
//!
//! Where it can, forward turns each of several chunks into its part of the gradients, and backward only scales
//! those. Otherwise forward keeps one chunk, and backward computes the others again.

mod chunks;
mod gradients;

pub use chunks::Chunking;

use backfuse_elementwise::{aligned_rows, as_matrix, cast, contiguous, mul_assign};
use backfuse_tensor::{Check, Context, DType, Error, Result, SavedTensor, Tensor};
use parking_lot::Mutex;

use self::{
    chunks::{Layer, Plan},
    gradients::Gradients,
};
use crate::{
    Extras, Options, Reduction, Returns,
    criterion::{Call, Criterion, Results},
    rows::Pass,
};

/// The output layer, and what it is applied to. All floats have one dtype.
#[derive(Clone, Copy, Debug)]
pub struct Inputs<'a> {
    /// `[.., width]`.
    pub hidden: &'a Tensor,
    /// `[classes, width]`; this rank's classes if they are split.
    pub weight: &'a Tensor,
    /// `[classes]`.
    pub bias: Option<&'a Tensor>,
    /// Integer classes, `[..]`.
    pub target: &'a Tensor,
}

/// The options of [`log_probs`].
#[derive(Clone, Debug)]
pub struct LogProbOptions {
    /// Divides the logits, after the cap. The default is 1.
    pub temperature: f32,
    /// Replaces each logit by `softcap * tanh(logit / softcap)`.
    pub softcap: Option<f32>,
    /// Tokens with this target give 0 and no gradient. The default is -100.
    pub ignore_index: i64,
    /// How the classes are split over ranks.
    pub sharding: Option<backfuse_shard::Sharding>,
}

impl Default for LogProbOptions {
    fn default() -> Self {
        LogProbOptions { temperature: 1.0, softcap: None, ignore_index: -100, sharding: None }
    }
}

/// What [`backward`] needs.
pub struct Saved {
    criterion: Criterion,
    plan: Plan,
    /// The hidden states, the weight and the bias.
    inputs: [Option<SavedTensor>; 3],
    needs: [bool; 3],
    /// What the ranks told each other of each chunk.
    gathered: Vec<Option<Tensor>>,
    /// For the first backward. A later one starts from the inputs.
    stored: Mutex<Option<Stored>>,
}

/// For an upstream value of 1.
enum Stored {
    /// Of the first chunk.
    Logits(Tensor),
    /// Of the only chunk.
    LogitsGradient(Tensor),
    Gradients(Gradients),
}

/// The loss, in f32. Logits are not an input here, so `in_place` and `overwrite_logits` do nothing. `needs`
/// says which of the hidden states, the weight and the bias want a gradient.
pub fn forward(
    ctx: &Context,
    inputs: Inputs<'_>,
    options: &Options,
    chunking: Chunking,
    returns: Returns,
    needs: [bool; 3],
) -> Result<(Tensor, Extras, Saved)> {
    let check = ctx.begin("linear_cross_entropy", inputs.hidden);
    let call = describe(ctx, &check, inputs, chunking, needs).and_then(|call| {
        let is_last = options.axis == -1 || options.axis == call.token_shape.len() as isize;
        check.option(is_last, "axis", options.axis, "the last")?;
        check.option(options.use_softmax, "use_softmax", "off", "it on")?;
        check.option(
            !returns.softmax,
            "softmax",
            "asked for",
            "`cross_entropy` for that, since it is as large as the logits",
        )?;
        let dtype = options.loss_dtype.unwrap_or(DType::F32);
        check.option(dtype == DType::F32, "loss_dtype", dtype, "f32")?;
        Ok(Call { returns, ..call })
    });
    let (results, saved) = run(ctx, Criterion::new(ctx, &check, options, call)?, inputs, chunking, needs)?;
    let (loss, extras) = saved.criterion.reduce(ctx, results, DType::F32)?;
    Ok((loss, extras, saved))
}

/// For each token, the log-probability of its target and the entropy of its distribution, both in f32.
pub fn log_probs(
    ctx: &Context,
    inputs: Inputs<'_>,
    options: &LogProbOptions,
    chunking: Chunking,
    needs: [bool; 3],
) -> Result<([Tensor; 2], Saved)> {
    let check = ctx.begin("linear_log_probs", inputs.hidden);
    let LogProbOptions { temperature, softcap, ignore_index, sharding } = options.clone();
    let call = describe(ctx, &check, inputs, chunking, needs).and_then(|call| {
        check.option(
            temperature > 0.0 && temperature.is_normal(),
            "temperature",
            temperature,
            "a finite number above 0",
        )?;
        Ok(Call { temperature: Some(temperature), ..call })
    });
    let options =
        Options { reduction: Reduction::None, softcap, ignore_index, sharding, ..Options::default() };
    let (results, saved) = run(ctx, Criterion::new(ctx, &check, &options, call)?, inputs, chunking, needs)?;
    Ok(([results.losses, results.entropies.expect("a temperature asks for them")], saved))
}

fn describe(
    ctx: &Context,
    check: &Check,
    inputs: Inputs<'_>,
    chunking: Chunking,
    needs: [bool; 3],
) -> Result<Call> {
    let Inputs { hidden, weight, bias, target } = inputs;
    check.float("hidden", hidden)?;
    let ((token_shape, width), [classes, _]) =
        (check.last_axis("hidden", hidden)?, check.axes("weight", weight, "[classes, width]")?);
    check.shape("weight", weight, &[classes, width])?;
    check.require(weight.numel() > 0, "weight", weight, "at least one class and one column")?;
    check.dtype("weight", weight, hidden.dtype())?;
    bias.iter().try_for_each(|bias| {
        check.shape("bias", bias, &[classes]).and(check.dtype("bias", bias, hidden.dtype()))
    })?;
    check.indices("target", target)?;
    check.shape("target", target, token_shape)?;
    let [scratch, tokens, kept] = [chunking.scratch_bytes, chunking.most_tokens, chunking.most_kept]
        .map(|limit| limit.unwrap_or(usize::MAX));
    check.option(tokens > 0, "most_tokens", tokens, "at least 1")?;
    let choices = [needs[0], needs[1], chunking.recompute]
        .into_iter()
        .fold(0, |bits, choice| 2 * bits + usize::from(choice));
    let (labels, layer) = (contiguous(ctx, target)?, [width, scratch, tokens, kept, choices]);
    let (token_shape, dtype) = (token_shape.into(), hidden.dtype());
    Ok(Call { labels, token_shape, classes, dtype, returns: Returns::default(), temperature: None, layer })
}

fn run(
    ctx: &Context,
    criterion: Criterion,
    inputs: Inputs<'_>,
    chunking: Chunking,
    needs: [bool; 3],
) -> Result<(Results, Saved)> {
    let (needs, given) = (
        [needs[0], needs[1], needs[2] && inputs.bias.is_some()],
        [Some(inputs.hidden), Some(inputs.weight), inputs.bias],
    );
    let (dtype, stores) = (inputs.weight.dtype(), needs.contains(&true) && !chunking.recompute);
    let can_differentiate = criterion.can_store_gradient(dtype);
    let differentiates = stores && can_differentiate;
    let plan = Plan::new(
        ctx,
        &criterion,
        inputs.weight,
        chunking,
        differentiates && needs[1] && dtype != DType::F32,
    )?;
    let ctx = &plan.context(ctx);
    let (layer, results) =
        (layer(ctx, &plan, given.map(|input| input.cloned()))?, criterion.empty_results(ctx)?);
    let mut gradients = (differentiates && plan.chunks() > 1)
        .then(|| Gradients::new(ctx, &layer, needs, None))
        .transpose()?;

    let (buffer, mut gathered) = (layer.buffer(ctx)?, vec![None; plan.chunks()]);
    for step in 0..plan.chunks() {
        // Gradients are always summed from the first chunk on, so a forward that cannot make them ends there.
        // `differentiates` would not do: ranks need one order, and may differ in whether the bias is frozen.
        let index = if can_differentiate { step } else { plan.chunks() - 1 - step };
        let chunk = layer.chunk(ctx, &buffer, index)?;
        layer.compute_logits(ctx, &chunk)?;
        let pass = Pass {
            results: Some(&results),
            gradient: differentiates.then_some(&chunk.logits),
            ..plan.pass(&criterion, &chunk)
        };
        gathered[index] = pass.run(ctx)?;
        gradients.iter_mut().try_for_each(|gradients| gradients.add(ctx, &layer, &chunk))?;
    }
    plan.report_skipped(ctx, &criterion, &buffer, &results)?;

    let stored = match gradients {
        Some(gradients) => Some(Stored::Gradients(gradients)),
        None if !stores || plan.chunks() == 0 => None,
        None if differentiates => Some(Stored::LogitsGradient(buffer)),
        None => Some(Stored::Logits(buffer)),
    };
    let inputs = given.map(|input| input.map(Tensor::save));
    Ok((results, Saved { criterion, plan, inputs, needs, gathered, stored: Mutex::new(stored) }))
}

fn layer<'a>(
    ctx: &Context,
    plan: &'a Plan,
    [hidden, weight, bias]: [Option<Tensor>; 3],
) -> Result<Layer<'a>> {
    let (hidden, weight) = hidden.zip(weight).expect("only the bias may be absent");
    // A weight that matmul would copy for each chunk is copied once.
    let weight = if weight.strides()[0] == 1 && weight.strides()[1] >= weight.shape()[0] {
        weight
    } else {
        aligned_rows(ctx, &weight, 1)?
    };
    Ok(Layer { plan, hidden: as_matrix(ctx, &hidden, ctx.pack_len(&hidden))?, weight, bias })
}

impl Saved {
    /// Fails if [`backward`] would refuse.
    pub fn check(&self) -> Result<()> {
        self.inputs
            .iter()
            .flatten()
            .chain([&self.criterion.labels])
            .try_for_each(|saved| saved.check(self.criterion.op))
    }
}

/// The wanted gradients of the hidden states, the weight and the bias.
///
/// `upstream` is that of the loss or the log-probabilities, and that of the entropy; `None` stands for zeros.
/// Given a `main_grad`, the weight's gradient is added into that and not returned.
pub fn backward(
    ctx: &Context,
    saved: &Saved,
    upstream: [Option<&Tensor>; 2],
    main_grad: Option<&Tensor>,
) -> Result<[Option<Tensor>; 3]> {
    let Saved { criterion, plan, needs, .. } = saved;
    let subject = match (upstream, criterion.temperature) {
        ([Some(subject), None], _) | ([_, Some(subject)], Some(_)) => subject,
        _ => {
            return Err(Error::argument(
                criterion.op,
                "upstream",
                "otherwise",
                "one for an output that forward gave",
            ));
        }
    };
    let check = ctx.begin("linear_cross_entropy_backward", subject);
    upstream.iter().flatten().try_for_each(|upstream| criterion.check_upstream(&check, upstream))?;
    saved.check()?;
    let [hidden, weight, bias] = saved
        .inputs
        .each_ref()
        .map(|input| input.as_ref().map(|input| input.get(ctx, criterion.op)).transpose());
    let (layer, main_grad) = (layer(ctx, plan, [hidden?, weight?, bias?])?, main_grad.filter(|_| needs[1]));
    if let Some(main_grad) = main_grad {
        check.float("main_grad", main_grad)?;
        check.shape("main_grad", main_grad, layer.weight.shape())?;
        check.writable("main_grad", main_grad)?;
    }
    let [by_loss, by_entropy] =
        upstream.map(|upstream| upstream.map(|upstream| cast(ctx, upstream, DType::F32)).transpose());
    let ctx = &plan.context(ctx);
    let (upstream, stored) = ([by_loss?, by_entropy?], saved.stored.lock().take());

    let (buffer, has_logits, has_gradient) = match stored {
        Some(Stored::Gradients(gradients)) => {
            return gradients.finish(ctx, &layer, criterion, upstream[0].as_ref(), main_grad);
        }
        Some(Stored::LogitsGradient(buffer)) => (buffer, true, true),
        Some(Stored::Logits(buffer)) => (buffer, true, false),
        None => (layer.buffer(ctx)?, false, false),
    };
    let mut gradients = Gradients::new(ctx, &layer, *needs, main_grad)?;
    for (index, gathered) in saved.gathered.iter().enumerate() {
        let chunk = layer.chunk(ctx, &buffer, index)?;
        if index > 0 || !has_logits {
            layer.compute_logits(ctx, &chunk)?;
        }
        match upstream.each_ref().map(Option::as_ref) {
            [Some(factor), _] if has_gradient => mul_assign(ctx, &chunk.logits, factor)?,
            upstream => drop(
                Pass {
                    gradient: Some(&chunk.logits),
                    upstream,
                    gathered: gathered.as_ref(),
                    ..plan.pass(criterion, &chunk)
                }
                .run(ctx)?,
            ),
        }
        gradients.add(ctx, &layer, &chunk)?;
    }
    drop(buffer);
    gradients.finish(ctx, &layer, criterion, None, main_grad)
}
