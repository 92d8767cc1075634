use backfuse_tensor::{Context, DType, Error, Result, Tensor};

pub(super) fn sort(
    ctx: &Context,
    op: &'static str,
    ids: &Tensor,
    limit: usize,
    skipped: i64,
) -> Result<Tensor> {
    const DIGIT_BITS: u32 = 8;
    let (mut sorted, mut spare) =
        (ctx.empty(&[ids.numel()], DType::I64)?, ctx.empty(&[ids.numel()], DType::I64)?);
    let ids = ids.read()?;
    for (row, key) in sorted.write()?.elements::<i64>().iter_mut().enumerate() {
        let value = ids.index(row);
        if !(0..limit as i64).contains(&value) {
            return Err(Error::Index { op, row, value, limit });
        }
        *key = (if value == skipped { limit as i64 } else { value }) << 32 | row as i64;
    }
    // Positions are in order already, so a stable pass for each digit of the ids is enough.
    for shift in (32..32 + usize::BITS - limit.leading_zeros()).step_by(DIGIT_BITS as usize) {
        let digit = |key: i64| (key >> shift) as usize % (1 << DIGIT_BITS);
        let (from, mut to, mut starts) = (sorted.read()?, spare.write()?, [0; 1 << DIGIT_BITS]);
        let (keys, places) = (from.elements::<i64>(), to.elements::<i64>());
        keys.iter().for_each(|&key| starts[digit(key)] += 1);
        starts.iter_mut().fold(0, |before, start| before + std::mem::replace(start, before));
        for &key in keys {
            places[starts[digit(key)]] = key;
            starts[digit(key)] += 1;
        }
        drop((from, to));
        std::mem::swap(&mut sorted, &mut spare);
    }
    Ok(sorted)
}
