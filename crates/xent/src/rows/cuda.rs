use std::sync::Arc;

use backfuse_cuda::{Grid, Program, Source, Specs, Stream, pack_len};
use backfuse_elementwise::cast;
use backfuse_tensor::{Context, DType, Result, Tensor};

use super::{Pass, Tokens};

static SOURCE: Source = Source(&[
    ("summary.cuh", include_str!("summary.cuh")),
    ("sweep.cuh", include_str!("sweep.cuh")),
    ("rows.cu", include_str!("rows.cu")),
]);

/// A thread holds this many bytes of a row, in about 100 registers in all. That many threads fit on a processor.
const HELD_BYTES: usize = 256;
const RESIDENT_THREADS: usize = 640;

/// What a program is compiled for, so that an option which is off costs nothing.
#[derive(Clone, Copy, Debug)]
struct Variant {
    logits: DType,
    labels: DType,
    softmax: Option<DType>,
    aligned: bool,
    capped: bool,
    smoothed: bool,
    weighted: bool,
    probabilities: bool,
    entropy: bool,
    predicts: bool,
    sharded: bool,
}

/// How a row is spread over threads. It is the same for every pass over the row, so all sum in one order.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Plan {
    /// Blocks per row.
    cluster: usize,
    threads: usize,
    /// 16-byte packs of logits per thread.
    packs: usize,
    /// Whether the row fits in those registers. If not, it is read a second time for the gradient.
    resident: bool,
}

impl Variant {
    fn plain(logits: DType) -> Variant {
        Variant {
            logits,
            labels: DType::I64,
            softmax: None,
            aligned: true,
            capped: false,
            smoothed: false,
            weighted: false,
            probabilities: false,
            entropy: false,
            predicts: false,
            sharded: false,
        }
    }

    fn held(self) -> DType {
        if self.capped { DType::F32 } else { self.logits }
    }

    fn has_shares(self) -> bool {
        self.smoothed || self.labels.is_float()
    }

    fn plan(self, specs: Specs, classes: usize) -> Plan {
        let (pack, label_bytes) =
            (pack_len(self.logits, 0), if self.labels.is_float() { self.labels.size() } else { 0 });
        let (row_packs, most_packs) =
            ((classes / pack).max(1), HELD_BYTES / pack / (self.held().size() + label_bytes));
        let packs = row_packs.div_ceil(32).min(most_packs);
        let threads = row_packs.div_ceil(packs);
        // Small blocks let several rows share a processor, one loading while another stores.
        let cluster = if specs.clusters { threads.div_ceil(128).next_power_of_two().min(8) } else { 1 };
        match threads.div_ceil(cluster).next_multiple_of(32) {
            threads @ ..=RESIDENT_THREADS => Plan { cluster, threads, packs, resident: true },
            _ => Plan { cluster, threads: 512, packs: most_packs / 2, resident: false },
        }
    }

    fn program(self, plan: Plan) -> Program {
        let (soft, resident_blocks) =
            (self.labels.is_float(), (RESIDENT_THREADS / plan.threads).clamp(1, 16));
        let types = [
            ("T", self.logits),
            ("Held", self.held()),
            ("Index", if soft { DType::I64 } else { self.labels }),
            ("Soft", if soft { self.labels } else { self.logits }),
            ("Probability", self.softmax.unwrap_or(self.logits)),
        ];
        let flags = [
            ("RESIDENT", plan.resident),
            ("ALIGNED", self.aligned),
            ("CAPPED", self.capped),
            ("SOFT", soft),
            ("SHARES", self.has_shares()),
            ("WEIGHTED", self.weighted && self.has_shares()),
            ("PROBABILITIES", self.probabilities),
            ("SOFTMAX", self.softmax.is_some()),
            ("ENTROPY", self.entropy),
            ("PREDICTS", self.predicts),
            ("SHARDED", self.sharded),
        ];
        let sizes = [
            ("CLUSTER", plan.cluster),
            ("THREADS", plan.threads),
            ("PACKS", plan.packs),
            ("MIN_BLOCKS", resident_blocks),
        ];
        let program = types
            .into_iter()
            .fold(Program::new(&SOURCE), |program, (name, dtype)| program.dtype(name, dtype));
        let numbers = flags.into_iter().map(|(name, flag)| (name, usize::from(flag))).chain(sizes);
        numbers.fold(program, |program, (name, number)| program.number(name, number))
    }
}

pub fn programs(specs: Specs, dtype: DType) -> Vec<Program> {
    let plain = Variant::plain(dtype);
    let loaded = Variant { capped: true, smoothed: true, weighted: true, predicts: true, ..plain };
    let regimes = [
        (3, Variant { labels: DType::I32, aligned: false, ..plain }),
        (128_256, plain),
        (700_000, plain),
        (128_256, loaded),
        (128_256, Variant { labels: dtype, ..plain }),
        (1000, Variant { softmax: Some(DType::F32), sharded: true, ..loaded }),
        (1000, Variant { labels: DType::F32, probabilities: true, weighted: true, ..plain }),
        (1000, Variant { entropy: true, ..plain }),
    ];
    regimes.map(|(classes, variant)| variant.program(variant.plan(specs, classes))).into()
}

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
    let sizes = [rows, ranks, first_token, own.start, own.len(), criterion.classes.all, skew];
    let inputs = ((matrices, vectors), (sizes, options.ignore_index));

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

    let (smoothing, sharpness) = (options.label_smoothing, criterion.temperature.map_or(1.0, f32::recip));
    let numbers = [
        options.lse_square_scale,
        smoothing / criterion.classes.all as f32,
        1.0 - smoothing,
        options.softcap.unwrap_or(1.0),
        sharpness,
    ];
    let formula = ([criterion.divisors[0].arg(stream)?, criterion.divisors[1].arg(stream)?], numbers);
    let (grid, fault) = (Grid::new(rows * plan.cluster, plan.threads), stream.fault_site(criterion.op));
    // SAFETY: the sizes are the tensors' own, the listed tokens are ours, and the kernel checks each target.
    unsafe {
        stream.launch(&variant.program(plan), c"cross_entropy", grid, &[&inputs, &outputs, &formula, &fault])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_resident_plan_covers_its_row() {
        let plain = Variant::plain(DType::Bf16);
        for (specs, variant) in [
            (Specs::PORTABLE, plain),
            (Specs::H100, plain),
            (Specs::H100, Variant { capped: true, labels: DType::F32, ..plain }),
        ] {
            for classes in (1..700_000).step_by(997) {
                let plan = variant.plan(specs, classes);
                assert!(
                    !plan.resident || plan.cluster * plan.threads * plan.packs >= classes / 8,
                    "{plan:?}"
                );
                assert!(
                    plan.packs > 0 && plan.threads <= 1024 && (specs.clusters || plan.cluster == 1),
                    "{plan:?}"
                );
            }
        }
    }
}
