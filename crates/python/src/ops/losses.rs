use std::sync::Arc;

use backfuse_elementwise as elementwise;
use backfuse_tensor::{Context, DType, Result, Scalar, Tensor};
use backfuse_xent::{
    self as xent, Extras, Options, Reduction, Returns,
    linear::{self, Chunking, Inputs, LogProbOptions},
};
use pyo3::prelude::*;

use crate::{
    call::{Call, Done, Outcome},
    distributed::sharding,
    place::Ledger,
};

fn reduction(call: &Call<'_>) -> PyResult<Reduction> {
    call.choice("reduction", &[("mean", Reduction::Mean), ("sum", Reduction::Sum), ("none", Reduction::None)])
}

/// What both forms of the loss take.
fn options(call: &Call<'_>, ledger: &Arc<Ledger>) -> PyResult<(Options, Returns)> {
    let options = Options {
        ignore_index: call.option("ignore_index")?,
        reduction: reduction(call)?,
        label_smoothing: call.option("label_smoothing")?,
        lse_square_scale: call.option("lse_square_scale")?,
        softcap: call.option("softcap")?,
        divisor: call.option::<Option<f32>>("divisor")?.map(Scalar::Host),
        sharding: sharding(call, ledger)?,
        ..Options::default()
    };
    let returns = Returns {
        z_loss: call.option("return_z_loss")?,
        token_accuracy: call.option("return_token_accuracy")?,
        predicted_tokens: call.option("return_predicted_tokens")?,
        softmax: false,
    };
    Ok((options, returns))
}

fn with_tensors(options: Options, weight: Option<&Tensor>, divisor: Option<&Tensor>) -> Options {
    Options {
        weight: weight.cloned(),
        divisor: divisor.cloned().map(Scalar::Device).or(options.divisor),
        ..options
    }
}

fn done(loss: Tensor, Extras { z_loss, token_accuracy, predicted_tokens, softmax }: Extras) -> Done {
    Done::new([Some(loss), z_loss, token_accuracy, predicted_tokens, softmax].into_iter().flatten())
}

pub fn cross_entropy(call: &Call<'_>) -> PyResult<Outcome> {
    let (ledger, [needs]) = (Arc::default(), call.needs());
    let (options, returns) = options(call, &ledger)?;
    let options = Options {
        axis: call.option("axis")?,
        use_softmax: call.option("use_softmax")?,
        loss_dtype: call.dtype("loss_dtype")?,
        in_place: call.option("in_place")?,
        overwrite_logits: call.option("overwrite_logits")?,
        ..options
    };
    let returns = Returns { softmax: call.option("return_softmax")?, ..returns };
    call.run_in(
        ledger,
        &["logits", "target", "weight?", "divisor?"],
        |ctx, [logits, target], [weight, divisor]| {
            let (loss, extras, saved) =
                xent::forward(ctx, logits, target, &with_tensors(options, weight, divisor), returns, needs)?;
            let backward =
                |ctx: &_, saved: &_, upstream: &_| Ok([Some(xent::backward(ctx, saved, upstream)?)]);
            Ok(done(loss, extras).with_simple_backward(saved, backward))
        },
    )
}

pub fn backward_from_softmax(call: &Call<'_>) -> PyResult<Outcome> {
    let (ignore_index, dtype) = (call.option("ignore_index")?, call.dtype("dtype")?.unwrap_or(DType::Bf16));
    call.run(&["softmax", "target", "upstream"], |ctx, [softmax, target, upstream], []| {
        Ok(Done::new([xent::backward_from_softmax(ctx, softmax, target, upstream, ignore_index, dtype)?]))
    })
}

fn chunking(call: &Call<'_>) -> PyResult<Chunking> {
    Ok(Chunking {
        scratch_bytes: call.option("scratch_bytes")?,
        most_tokens: call.option("most_tokens")?,
        most_kept: call.option("most_kept")?,
        recompute: call.option("recompute")?,
        allow_tf32: call.option("allow_tf32")?,
    })
}

pub fn linear_cross_entropy(call: &Call<'_>) -> PyResult<Outcome> {
    let (ledger, chunking, needs) = (Arc::default(), chunking(call)?, call.needs());
    let (options, returns) = options(call, &ledger)?;
    let names = ["hidden", "weight", "bias?", "target", "ce_weight?", "divisor?"];
    call.run_in(ledger, &names, |ctx, [hidden, weight, target], [bias, ce_weight, divisor]| {
        let (inputs, options) =
            (Inputs { hidden, weight, bias, target }, with_tensors(options, ce_weight, divisor));
        let (loss, extras, saved) = linear::forward(ctx, inputs, &options, chunking, returns, needs)?;
        Ok(done(loss, extras)
            .with_backward(saved, |ctx, saved, given| linear_backward(ctx, saved, given, None)))
    })
}

pub fn linear_log_probs(call: &Call<'_>) -> PyResult<Outcome> {
    let (ledger, chunking, needs) = (Arc::default(), chunking(call)?, call.needs());
    let options = LogProbOptions {
        temperature: call.option("temperature")?,
        softcap: call.option("softcap")?,
        ignore_index: call.option("ignore_index")?,
        sharding: sharding(call, &ledger)?,
    };
    call.run_in(ledger, &["hidden", "weight", "bias?", "target"], |ctx, [hidden, weight, target], [bias]| {
        let (results, saved) =
            linear::log_probs(ctx, Inputs { hidden, weight, bias, target }, &options, chunking, needs)?;
        Ok(Done::new(results)
            .with_backward(saved, |ctx, saved, given| linear_backward(ctx, saved, given, given[1].as_ref())))
    })
}

fn linear_backward(
    ctx: &Context,
    saved: &linear::Saved,
    given: &[Option<Tensor>],
    of_entropy: Option<&Tensor>,
) -> Result<[Option<Tensor>; 3]> {
    linear::backward(ctx, saved, [given[0].as_ref(), of_entropy], given[given.len() - 1].as_ref())
}

pub fn l1_loss(call: &Call<'_>) -> PyResult<Outcome> {
    let (reduction, needs) = (reduction(call)?, call.needs());
    call.run(&["input", "target"], |ctx, [input, target], []| {
        let (loss, saved) = elementwise::l1_loss(ctx, input, target, reduction, needs)?;
        Ok(Done::new([loss]).with_simple_backward(saved, elementwise::l1_loss_backward))
    })
}
