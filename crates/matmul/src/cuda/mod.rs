mod ragged;

pub use ragged::product;

use std::sync::Arc;

use backfuse_cuda::{Gemm, GemmOperand, Stream};
use backfuse_elementwise::copy;
use backfuse_tensor::{Context, DType, Result};

use crate::{Destination, Epilogue, Operand, Options};

/// cuBLASLt puts the batch on a grid axis, which ends here.
const LARGEST_BATCH: usize = 65535;

fn vendor_product(
    ctx: &Context,
    stream: &Arc<Stream>,
    left: &Operand,
    right: &Operand,
    Destination { out, epilogue, workspace }: Destination<'_>,
    options: Options,
) -> Result<()> {
    let (batch, rows, depth, cols) =
        (left.tensor.shape()[0], left.tensor.shape()[1], left.tensor.shape()[2], out.shape()[1]);
    let batch_stride = |stride| if batch == 1 { 0 } else { stride };
    let describe = |Operand { tensor, transposed, pitch }: &Operand| GemmOperand {
        dtype: tensor.dtype(),
        transposed: *transposed,
        pitch: *pitch,
        batch_stride: batch_stride(tensor.strides()[0]),
    };
    let result = GemmOperand {
        dtype: out.dtype(),
        transposed: false,
        pitch: if out.shape()[0] == 1 { cols } else { out.strides()[0] },
        batch_stride: batch_stride(rows * cols),
    };
    let operands = [describe(left), describe(right), result];
    let starts = [left.tensor.address(stream)?, right.tensor.address(stream)?, out.address_mut(stream)?];
    let workspace = ctx.empty(&[workspace.min(Gemm::WORKSPACE) / 4], DType::F32)?;
    // The vendor's kernels for unaligned 16-bit matrices round their sums before they add a bias.
    let is_aligned = (operands.iter().zip(starts)).all(|(operand, start)| {
        (operand.pitch | operand.batch_stride | depth | cols).is_multiple_of(8) && start.is_multiple_of(16)
    });
    let epilogue = match epilogue {
        Epilogue::Bias(bias) if !is_aligned && out.dtype() != DType::F32 => {
            copy(ctx, out, bias).map(|()| Epilogue::Accumulate)?
        }
        other => other,
    };
    let bias = if let Epilogue::Bias(bias) = epilogue { bias.address(stream)? } else { 0 };
    for first in (0..batch).step_by(LARGEST_BATCH) {
        let gemm = Gemm {
            batch: LARGEST_BATCH.min(batch - first),
            rows,
            cols,
            depth,
            operands,
            allow_tf32: options.allow_tf32,
            accumulate: matches!(epilogue, Epilogue::Accumulate),
            has_bias: bias != 0,
            workspace: workspace.bytes(),
        };
        let addresses = std::array::from_fn(|i| {
            starts[i] + (first * operands[i].batch_stride * operands[i].dtype.size()) as u64
        });
        // SAFETY: the description was made from these tensors' layouts.
        unsafe { stream.gemm(&gemm, addresses, bias, workspace.address_mut(stream)?) }?;
    }
    Ok(())
}
