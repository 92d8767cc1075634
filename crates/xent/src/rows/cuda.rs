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

/// A thread holds this many bytes of a row.
const HELD_BYTES: usize = 256;

/// More than the shared memory in which a cluster exchanges its summaries.
const EXCHANGE_BYTES: usize = 10 << 10;

/// A cluster takes up to this many rows, so long as that leaves this many clusters to even out the card's load.
const MOST_ROWS_PER_CLUSTER: usize = 8;
const FEWEST_CLUSTERS: usize = 512;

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
    /// The shared memory in which a block keeps its class weights, and that into which it fetches its next row.
    /// Each is 0 if it is not needed or does not fit.
    staged: [usize; 2],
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
        let (pack, label_size) =
            (pack_len(self.logits, 0), if self.labels.is_float() { self.labels.size() } else { 0 });
        let (row_packs, pack_bytes) = ((classes / pack).max(1), pack * (self.held().size() + label_size));
        let (usual_packs, most_blocks) = (HELD_BYTES / pack_bytes, if specs.clusters { 8 } else { 1 });
        let mut packs = row_packs.div_ceil(32).min(usual_packs);
        // Small blocks let several rows share a processor, one loading while another stores.
        let block = if self.repeats() { self.resident_threads() / 2 } else { 128 };
        let cluster = row_packs.div_ceil(packs * block).next_power_of_two().min(most_blocks);
        // Two blocks on a processor are worth a quarter more registers.
        if self.repeats() && row_packs <= cluster * block * (usual_packs * 5 / 4) {
            packs = packs.max(row_packs.div_ceil(cluster * block));
        }
        let threads = row_packs.div_ceil(packs * cluster).next_multiple_of(32);
        if threads > self.resident_threads() {
            return Plan { cluster, threads: 512, packs: usual_packs / 2, resident: false, staged: [0; 2] };
        }
        let packs = row_packs.div_ceil(cluster * threads);
        let mut room =
            (specs.shared_memory / (self.resident_threads() / threads).min(2)).saturating_sub(EXCHANGE_BYTES);
        let mut take = |wanted: bool, size: usize| {
            let bytes =
                Some(threads * packs * pack * size).filter(|&bytes| wanted && bytes <= room).unwrap_or(0);
            room -= bytes;
            bytes
        };
        let staged = [
            take(self.weighted && self.has_shares(), 4),
            take(self.repeats() && self.aligned, self.logits.size() + label_size),
        ];
        Plan { cluster, threads, packs, resident: true, staged }
    }

    /// How many fit on a processor, at about 100 registers each, or 128 if they take several rows.
    fn resident_threads(self) -> usize {
        if self.repeats() { 512 } else { 640 }
    }

    /// Whether a cluster takes several rows. That pays where a row takes too long to compute for other blocks to
    /// keep memory busy meanwhile.
    fn repeats(self) -> bool {
        self.capped || self.has_shares()
    }

    fn program(self, plan: Plan) -> Program {
        let (soft, resident_blocks) =
            (self.labels.is_float(), (self.resident_threads() / plan.threads).clamp(1, 16));
        let types = [
            ("T", self.logits),
            ("Held", self.held()),
            ("Index", if soft { DType::I64 } else { self.labels }),
            ("Soft", if soft { self.labels } else { self.logits }),
            ("Probability", self.softmax.unwrap_or(self.logits)),
        ];
        let flags = [
            ("RESIDENT", plan.resident),
            ("STAGES_WEIGHTS", plan.staged[0] > 0),
            ("STAGES_ROWS", plan.staged[1] > 0),
            ("SMOOTHED", self.smoothed),
            ("REPEATS", self.repeats()),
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
    let rows_per_cluster =
        if variant.repeats() { (rows / FEWEST_CLUSTERS).clamp(1, MOST_ROWS_PER_CLUSTER) } else { 1 };
    let clusters = if variant.repeats() { rows.div_ceil(pack * rows_per_cluster) * pack } else { rows };
    let sizes =
        [rows, rows_per_cluster, ranks, first_token, own.start, own.len(), criterion.classes.all, skew];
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
        options.softcap.map_or(1.0, f32::recip),
        sharpness * options.softcap.unwrap_or(1.0),
    ];
    let formula = ([criterion.divisors[0].arg(stream)?, criterion.divisors[1].arg(stream)?], numbers);
    let (grid, fault) = (
        Grid {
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
