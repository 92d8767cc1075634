//! Launching a pass. The arguments follow the structs in `rows.cu` and `summary.cuh`, field by field.

mod plan;

pub use plan::programs;

use std::sync::Arc;

use backfuse_cuda::{Grid, Stream, pack_len};
use backfuse_elementwise::cast;
use backfuse_tensor::{Context, DType, Result, Tensor};

use self::plan::Variant;
use super::{Pass, Tokens};

/// A cluster takes up to this many rows, so long as that leaves this many clusters to even out the card's load.
const MOST_ROWS_PER_CLUSTER: usize = 16;
const FEWEST_CLUSTERS: usize = 512;

pub fn run(
    ctx: &Context,
    stream: &Arc<Stream>,
    pass: &Pass<'_>,
    labels: &Tensor,
    summaries: Option<&Tensor>,
) -> Result<()> {
    let Pass { criterion, logits, results, .. } = *pass;
    let (options, own, rows) = (&criterion.options, &criterion.classes.own, logits.shape()[0]);
    // Rows are cut into packs as those of a dense, aligned matrix would be, so that strides change no bit.
    let (pack, logits_arg) = (pack_len(logits.dtype(), 0), logits.rows_arg(stream)?);
    let skew = if pass.padded { 0 } else { own.len() % pack };
    let variant = Variant {
        logits: logits.dtype(),
        labels: labels.dtype(),
        softmax: criterion.returns.softmax.then(|| options.loss_dtype.unwrap_or(logits.dtype())),
        aligned: logits_arg.0.is_multiple_of(16) && (rows == 1 || logits_arg.1 % pack == skew),
        capped: options.softcap.is_some(),
        smoothed: options.label_smoothing > 0.0,
        weighted: options.weight.is_some(),
        probabilities: !options.use_softmax,
        entropy: criterion.temperature.is_some(),
        predicts: criterion.predicts(),
        sharded: criterion.classes.group.is_some(),
    };
    let plan = variant.plan(stream.gpu().specs(), own.len());

    // Row `r` of this dense copy lies against the packs as row `r` of the logits does.
    let repeat = |weight: &Tensor| {
        let copies = if skew == 0 { 1 } else { pack };
        cast(ctx, &weight.narrow(0, own.start, own.len())?.broadcast_to(&[copies, own.len()])?, DType::F32)
    };
    let weights = options.weight.as_ref().filter(|_| variant.has_shares()).map(repeat).transpose()?;
    let (read, write) = (
        |tensor| Tensor::optional_address(tensor, stream),
        |tensor| Tensor::optional_address_mut(tensor, stream),
    );
    let by_token = |values| Ok((read(values)?, usize::from(values.is_some_and(|values| values.numel() > 1))));
    let (listed, first_token) = match pass.tokens {
        Tokens::From(first) => (None, *first),
        Tokens::Listed(listed) => (Some(listed), 0),
    };
    let matrices = [
        logits_arg,
        (labels.address(stream)?, own.len()),
        (read(weights.as_ref())?, if skew == 0 { 0 } else { own.len() }),
        by_token(pass.upstream[0])?,
        by_token(pass.upstream[1])?,
    ];
    let vectors =
        [labels.address(stream)?, read(listed)?, read(options.weight.as_ref())?, read(pass.gathered)?];
    let ranks = pass.gathered.map_or(0, |gathered| gathered.shape()[0]);
    let rows_per_cluster =
        if variant.repeats() { (rows / FEWEST_CLUSTERS).clamp(1, MOST_ROWS_PER_CLUSTER) } else { 1 };
    let clusters = if variant.repeats() { rows.div_ceil(pack * rows_per_cluster) * pack } else { rows };
    let sizes =
        [rows, rows_per_cluster, ranks, first_token, own.start, own.len(), criterion.classes.all, skew];
    let inputs = ((matrices, vectors), (sizes, (plan.stretch, options.ignore_index)));

    let matrices = [
        Tensor::optional_rows_arg_mut(pass.gradient, stream)?,
        Tensor::optional_rows_arg_mut(pass.softmax, stream)?,
    ];
    let by_token = results.map_or([None; 5], |results| {
        [
            Some(&results.losses),
            results.z_losses.as_ref(),
            results.hits.as_ref(),
            results.entropies.as_ref(),
            results.predicted.as_ref(),
        ]
    });
    let [losses, z_losses, hits, entropies, predicted] = by_token.map(write);
    let outputs = (matrices, [losses?, z_losses?, hits?, entropies?, predicted?, write(summaries)?]);

    let (smoothing, sharpness) = (options.label_smoothing, criterion.sharpness());
    let numbers = [
        options.lse_square_scale,
        criterion.even_share(),
        1.0 - smoothing,
        options.softcap.map_or(1.0, f32::recip),
        sharpness * options.softcap.unwrap_or(1.0),
    ];
    let formula = ([criterion.divisors[0].arg(stream)?, criterion.divisors[1].arg(stream)?], numbers);
    let (grid, fault) = (
        Grid {
            early: false,
            cluster: plan.cluster,
            blocks: clusters * plan.cluster,
            threads: plan.threads,
            shared_memory: plan.staged.iter().sum(),
        },
        stream.fault_site(criterion.op),
    );
    // SAFETY: the sizes are the tensors' own, the listed tokens are ours, and the kernel checks each target.
    unsafe {
        stream.launch(&variant.program(plan), c"cross_entropy", grid, &[&inputs, &outputs, &formula, &fault])
    }
}
