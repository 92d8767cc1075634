use backfuse_aclnn::{
    Array, Indices, Queue,
    operators::{Addmm, GroupedMatmulAdd, Matmul},
};
use backfuse_tensor::{DType, Result};

use crate::{Destination, Epilogue, Operand};

/// Of the vendor's grouped products, but for the axis that the groups divide.
pub const LONGEST_AXIS: usize = 65535;

pub fn product(queue: Queue<'_>, left: &Operand, right: &Operand, to: Destination<'_>) -> Result<()> {
    let (batch, rows, cols) = (left.tensor.shape()[0], left.tensor.shape()[1], to.out.shape()[1]);
    let out = queue.array(to.out).reshape(&[batch, rows, cols]);
    let [a, b, out] = [queue.array(&left.tensor), queue.array(&right.tensor), out]
        .map(|array| if batch == 1 { array.reshape(&array.shape()[1..]) } else { array });
    // Asked for f32 from 16 bits, the vendor's plain products may round to 16 bits first.
    let is_widening = out.dtype() != a.dtype();
    match to.epilogue {
        Epilogue::None if !is_widening => out.write_with(|out| Matmul::run(queue, &a, &b, out)),
        Epilogue::Bias(bias) if !is_widening => {
            out.write_with(|out| Addmm::run(queue, &queue.array(bias), &a, &b, out))
        }
        _ if is_widening && batch == 1 && cols <= LONGEST_AXIS && GroupedMatmulAdd::is_usable() => {
            add_as_one_group(&a, &b, &out, to)
        }
        _ => in_f32(&a, &b, &out, to),
    }
}

/// The one product that sums 16-bit operands into f32 at the matrix units' full rate.
fn add_as_one_group(a: &Array<'_>, b: &Array<'_>, out: &Array<'_>, to: Destination<'_>) -> Result<()> {
    let (queue, b, [rows, depth]) = (a.queue(), b.dense(), [0, 1].map(|axis| a.shape()[axis]));
    match to.epilogue {
        Epilogue::None => out.assign(0.0)?,
        Epilogue::Bias(bias) => out.assign(queue.array(bias))?,
        Epilogue::Accumulate => {}
    }
    // SAFETY: the group ends with the operands' last row.
    let end = unsafe { Indices::trusted(queue.full(&[1], depth, DType::I64), depth + 1) };
    queue.blocks_within(&[rows], depth, (to.workspace / 4).min(LONGEST_AXIS * depth)).iter().try_for_each(
        |block| {
            let (out, x) = (out.block(block), a.block(block).transpose(0, 1).dense());
            let sums = out.dense();
            // SAFETY: as above.
            let end = unsafe { end.vouched() };
            GroupedMatmulAdd::run(queue, &x, &b, end, &sums.reshape(&[&[1], out.shape()].concat()))?;
            if out.is_dense() { Ok(()) } else { out.assign(sums) }
        },
    )
}

fn in_f32(a: &Array<'_>, b: &Array<'_>, out: &Array<'_>, to: Destination<'_>) -> Result<()> {
    let (queue, b, last) = (a.queue(), b.wide(), a.shape().len() - 1);
    let cost = a.shape()[last] + out.shape()[last];
    queue.blocks_within(&out.shape()[..last], cost, to.workspace / 8).iter().try_for_each(|block| {
        let (a, b, out) = (a.block(block).wide(), b.block(&block.leading(last - 1)), out.block(block));
        let sums = queue.produce(out.shape(), DType::F32, |sums| Matmul::run(queue, &a, &b, sums));
        match to.epilogue {
            Epilogue::None => out.assign(sums),
            Epilogue::Bias(bias) => out.assign(sums + queue.array(bias)),
            Epilogue::Accumulate => out.add_assign(&sums),
        }
    })
}
