use backfuse_tensor::{Result, Tensor};

use super::OP;
use crate::tokens;

pub(super) fn correct(
    [softmax, target, upstream]: [&Tensor; 3],
    ignore_index: i64,
    classes: usize,
    gradient: &Tensor,
) -> Result<()> {
    tokens::cpu::tally(OP, target, classes, ignore_index, None)?;
    let (softmax, target, upstream, mut gradient) =
        (softmax.read()?, target.read()?, upstream.read()?, gradient.write()?);
    let (softmax, mut gradient) = (softmax.matrix(), gradient.matrix());
    for (row, upstream) in upstream.elements::<f32>().iter().enumerate() {
        match target.index(row) {
            class if class == ignore_index => gradient.row(row).bytes_mut().fill(0),
            class => {
                gradient.row(row).set(class as usize, (softmax.row(row).get(class as usize) - 1.0) * upstream)
            }
        }
    }
    Ok(())
}
