use backfuse_tensor::{Device, Error, Layout, Result, Tensor};

/// The cosine and sine of each token's angles, as `[tokens, size]` or `[batch, tokens, size]` in any float
/// dtype. As in transformers, a row holds its `size / 2` values twice; only the first half is read.
#[derive(Clone, Debug)]
pub struct Tables {
    /// The cosines.
    pub cos: Tensor,
    /// The sines.
    pub sin: Tensor,
}

impl Tables {
    /// f32 tables in which pair `i` turns by `position * theta^(-2i / size)`. Angles are computed in f64,
    /// so that distant neighbours stay apart.
    pub fn new(
        positions: impl ExactSizeIterator<Item = usize>,
        size: usize,
        theta: f64,
        device: Device,
    ) -> Result<Tables> {
        if size == 0 || !size.is_multiple_of(2) {
            return Err(Error::argument("rope_tables", "size", size, "an even number above 0"));
        }
        if !(theta.is_finite() && theta > 0.0) {
            return Err(Error::argument("rope_tables", "theta", theta, "a finite number above 0"));
        }
        let shape = [positions.len(), size];
        let (count, mut cos, mut sin) = (Layout::contiguous(&shape)?.numel(), Vec::new(), Vec::new());
        let reserved = cos.try_reserve_exact(count).and(sin.try_reserve_exact(count));
        reserved.map_err(|_| Error::OutOfMemory { device: "cpu".into(), bytes: count * 4 })?;
        for position in positions {
            for pair in 0..size / 2 {
                let angle = position as f64 * theta.powf(-2.0 * pair as f64 / size as f64);
                cos.push(angle.cos() as f32);
                sin.push(angle.sin() as f32);
            }
            cos.extend_from_within(cos.len() - size / 2..);
            sin.extend_from_within(sin.len() - size / 2..);
        }
        Ok(Tables {
            cos: Tensor::from_slice(&cos, &shape, device)?,
            sin: Tensor::from_slice(&sin, &shape, device)?,
        })
    }
}
