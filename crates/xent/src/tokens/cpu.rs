use backfuse_tensor::{Error, Reader, Result, Tensor};

pub fn tally(
    op: &'static str,
    targets: &Tensor,
    classes: usize,
    ignore_index: i64,
    weight: Option<&Tensor>,
) -> Result<[f32; 2]> {
    let (count, targets, weight) = (targets.numel(), targets.read()?, weight.map(Tensor::read).transpose()?);
    let (weights, mut total, mut kept) = (weight.as_ref().map(Reader::elements::<f32>), 0.0, 0usize);
    for (row, value) in
        (0..count).map(|row| (row, targets.index(row))).filter(|&(_, value)| value != ignore_index)
    {
        if !(0..classes as i64).contains(&value) {
            return Err(Error::Index { op, row, value, limit: classes });
        }
        total += weights.map_or(1.0, |weights| f64::from(weights[value as usize]));
        kept += 1;
    }
    Ok([total as f32, kept as f32])
}

pub fn kept_first(targets: &Tensor, ignore_index: i64, most_kept: usize, order: &Tensor) -> Result<usize> {
    let (count, targets, mut order) = (targets.numel(), targets.read()?, order.write()?);
    let (order, mut kept) = (order.elements::<i64>(), 0);
    for row in 0..count {
        if targets.index(row) == ignore_index {
            order[count - 1 - (row - kept)] = row as i64;
        } else if kept == most_kept {
            return Err(Error::Index { op: super::TOO_MANY_KEPT, row, value: kept as i64, limit: most_kept });
        } else {
            order[kept] = row as i64;
            kept += 1;
        }
    }
    Ok(kept)
}
