use std::sync::Arc;

use backfuse_cuda::{Grid, Program, Source, Specs, Stream, pack_len};
use backfuse_tensor::{Context, DType, Result, Tensor};

use crate::{OP, Pass};

static ROWS: Source = Source(&[("xent.cu", include_str!("xent.cu"))]);
static COUNT: Source = Source(&[("count.cu", include_str!("count.cu"))]);

/// A thread holds up to 64 registers of logits, and about 100 in all. That many threads fit on a processor.
const MOST_PACKS: usize = 16;
const RESIDENT_THREADS: usize = 640;

/// How a row is spread over threads. It depends on the width alone, so that every pass sums in one order.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Plan {
    /// Blocks per row.
    cluster: usize,
    threads: usize,
    /// 16-byte packs per thread.
    packs: usize,
    /// Whether the row fits in those registers. If not, it is read a second time for the gradient.
    resident: bool,
}

impl Plan {
    fn new(specs: Specs, dtype: DType, classes: usize) -> Plan {
        let row_packs = (classes / pack_len(dtype, 0)).max(1);
        let packs = row_packs.div_ceil(32).min(MOST_PACKS);
        let threads = row_packs.div_ceil(packs);
        // Small blocks let several rows share a processor, one loading while another stores.
        let cluster = if specs.clusters { threads.div_ceil(128).next_power_of_two().min(8) } else { 1 };
        match threads.div_ceil(cluster).next_multiple_of(32) {
            threads @ ..=RESIDENT_THREADS => Plan { cluster, threads, packs, resident: true },
            _ => Plan { cluster, threads: 1024, packs: 4, resident: false },
        }
    }

    fn program(self, dtype: DType, index: DType, aligned: bool) -> Program {
        let program = Program::new(&ROWS).dtype("T", dtype).dtype("Index", index).number("ALIGNED", aligned);
        let program = program.number("MIN_BLOCKS", (RESIDENT_THREADS / self.threads).clamp(1, 16));
        program
            .number("CLUSTER", self.cluster)
            .number("THREADS", self.threads)
            .number("PACKS", self.packs)
            .number("RESIDENT", self.resident)
    }
}

/// A program for each regime of this crate's device code.
pub fn programs(specs: Specs, dtype: DType) -> Vec<Program> {
    let regimes = [(3, DType::I32, false), (128_256, DType::I64, true), (700_000, DType::I64, true)];
    let rows = regimes
        .map(|(classes, index, aligned)| Plan::new(specs, dtype, classes).program(dtype, index, aligned));
    [&rows[..], &[Program::new(&COUNT).dtype("Index", DType::I64)]].concat()
}

pub fn count_kept(ctx: &Context, stream: &Arc<Stream>, target: &Tensor, ignore_index: i64) -> Result<Tensor> {
    let (count, program) = (ctx.empty(&[], DType::F32)?, Program::new(&COUNT).dtype("Index", target.dtype()));
    let (from, to) = (target.address(stream)?, count.address_mut(stream)?);
    // SAFETY: `target` is contiguous.
    unsafe {
        stream.launch(
            &program,
            c"count_kept",
            Grid::new(1, 1024),
            &[&from, &target.numel(), &ignore_index, &to],
        )
    }?;
    Ok(count)
}

pub fn run(stream: &Arc<Stream>, pass: &Pass<'_>) -> Result<()> {
    let (dtype, rows, classes) = (pass.logits.dtype(), pass.logits.shape()[0], pass.logits.shape()[1]);
    let (logits, gradient) =
        (pass.logits.rows_arg(stream)?, Tensor::optional_rows_arg_mut(pass.gradient, stream)?);
    // The kernel cuts rows into packs as if the matrix were dense and aligned.
    let pack = pack_len(dtype, 0);
    let aligned = logits.0.is_multiple_of(16) && (rows == 1 || logits.1 % pack == classes % pack);
    let plan = Plan::new(stream.gpu().specs(), dtype, classes);
    let losses = pass.losses.map_or(Ok(0), |losses| losses.address_mut(stream))?;
    let upstream = pass.upstream.map_or(Ok((0, 0)), |upstream| {
        upstream.address(stream).map(|first| (first, usize::from(upstream.numel() > 1)))
    })?;
    let (target, divisor) = (pass.target.address(stream)?, pass.divisor.arg(stream)?);
    // SAFETY: the sizes are the tensors' own, and the kernel checks each target before using it.
    unsafe {
        stream.launch(
            &plan.program(dtype, pass.target.dtype(), aligned),
            c"cross_entropy",
            Grid::new(rows * plan.cluster, plan.threads),
            &[
                &logits,
                &target,
                &classes,
                &pass.ignore_index,
                &divisor,
                &losses,
                &gradient,
                &upstream,
                &stream.fault_site(OP),
            ],
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_resident_plan_covers_its_row() {
        for specs in [Specs::PORTABLE, Specs::H100] {
            for classes in (1..700_000).step_by(997) {
                let plan = Plan::new(specs, DType::Bf16, classes);
                assert!(
                    !plan.resident || plan.cluster * plan.threads * plan.packs >= classes / 8,
                    "{plan:?}"
                );
                assert!(plan.threads <= 1024 && (specs.clusters || plan.cluster == 1), "{plan:?}");
            }
        }
    }
}
