//! Which program serves a row, and how the row is spread over threads.

use backfuse_cuda::{Program, Source, Specs, pack_len};
use backfuse_tensor::DType;

static SOURCE: Source = Source(&[
    ("summary.cuh", include_str!("summary.cuh")),
    ("sweep.cuh", include_str!("sweep.cuh")),
    ("rows.cu", include_str!("rows.cu")),
]);

/// A thread holds this many bytes of a row.
const HELD_BYTES: usize = 256;

/// More than the shared memory in which a cluster exchanges its summaries.
const EXCHANGE_BYTES: usize = 10 << 10;

/// What a program is compiled for, so that an option which is off costs nothing.
#[derive(Clone, Copy, Debug)]
pub(super) struct Variant {
    pub logits: DType,
    pub labels: DType,
    pub softmax: Option<DType>,
    pub aligned: bool,
    pub capped: bool,
    pub smoothed: bool,
    pub weighted: bool,
    pub probabilities: bool,
    pub entropy: bool,
    pub predicts: bool,
    pub sharded: bool,
}

/// How a row is spread over threads. It is the same for every pass over the row, so all sum in one order.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Plan {
    /// Blocks per row.
    pub cluster: usize,
    pub threads: usize,
    /// 16-byte packs of logits per thread.
    packs: usize,
    /// The packs that a block takes, and the fewest that a thread then has.
    pub stretch: usize,
    sure_packs: usize,
    /// Whether the row fits in its threads' registers. If not, it is read a second time for the gradient.
    resident: bool,
    /// The shared memory in which a block keeps its class weights, and that into which it fetches its next row.
    /// Each is 0 if it is not needed or does not fit.
    pub staged: [usize; 2],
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

    pub fn has_shares(self) -> bool {
        self.smoothed || self.labels.is_float()
    }

    pub fn plan(self, specs: Specs, classes: usize) -> Plan {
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
        // Where arithmetic sets the pace, each of a processor's four schedulers should get as many warps.
        let warps = if self.repeats() && cluster > 1 { 4 } else { 1 };
        let threads = row_packs.div_ceil(packs * cluster).next_multiple_of(32 * warps);
        if threads > self.resident_threads() {
            let (threads, packs) = (512, usual_packs / 2);
            let stretch = threads * packs;
            return Plan { cluster, threads, packs, stretch, sure_packs: 0, resident: false, staged: [0; 2] };
        }
        // Blocks share the row evenly, in whole cache lines. A row that starts within a pack may have one fewer.
        let stretch = row_packs.div_ceil(cluster).next_multiple_of(8);
        let (packs, sure_packs) =
            (stretch.div_ceil(threads), row_packs.saturating_sub(1 + (cluster - 1) * stretch) / threads);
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
        Plan { cluster, threads, packs, stretch, sure_packs, resident: true, staged }
    }

    /// How many fit on a processor, at about 100 registers each, or 128 if they take several rows.
    fn resident_threads(self) -> usize {
        if self.repeats() { 512 } else { 640 }
    }

    /// Whether a cluster takes several rows. That pays where a row takes too long to compute for other blocks to
    /// keep memory busy meanwhile.
    pub fn repeats(self) -> bool {
        self.capped || self.has_shares()
    }

    pub fn program(self, plan: Plan) -> Program {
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
            ("SURE_PACKS", plan.sure_packs),
            ("MIN_BLOCKS", resident_blocks),
        ];
        let program = types
            .into_iter()
            .fold(Program::new(&SOURCE), |program, (name, dtype)| program.dtype(name, dtype));
        let numbers = flags.into_iter().map(|(name, flag)| (name, usize::from(flag))).chain(sizes);
        numbers.fold(program, |program, (name, number)| program.number(name, number))
    }
}

/// A program for each regime.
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
                assert!(!plan.resident || plan.cluster * plan.stretch >= classes / 8, "{plan:?}");
                assert!(plan.threads * plan.packs >= plan.stretch, "{plan:?}");
                let sure = (plan.cluster - 1) * plan.stretch + plan.threads * plan.sure_packs;
                assert!(plan.sure_packs == 0 || sure <= (classes - 7) / 8, "{plan:?}");
                assert!(
                    plan.packs > 0 && plan.threads <= 1024 && (specs.clusters || plan.cluster == 1),
                    "{plan:?}"
                );
            }
        }
    }
}
