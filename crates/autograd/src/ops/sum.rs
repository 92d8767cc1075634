use backfuse_elementwise::{mean, reshape, scale, sum, sum_to};
use backfuse_tensor::{Dims, Error, Result, dims};

use crate::Var;

impl Var {
    /// The sum of all elements.
    ///
    /// ```
    /// # use backfuse::{Device::Cpu, *};
    /// let x = Var::from_slice(&[1.0f32, 2.0, 3.0, 4.0], &[2, 2], Cpu)?;
    /// assert_eq!(x.sum()?.item()?, 10.0);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn sum(&self) -> Result<Var> {
        let shape = dims(self.shape());
        self.linear_map("sum", sum, move |_, upstream| upstream.broadcast_to(&shape))
    }

    /// The mean of all elements.
    ///
    /// ```
    /// # use backfuse::{Device::Cpu, *};
    /// let x = Var::from_slice(&[1.0f32, 2.0, 3.0, 4.0], &[2, 2], Cpu)?;
    /// assert_eq!(x.mean()?.item()?, 2.5);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn mean(&self) -> Result<Var> {
        let (shape, share) = (dims(self.shape()), 1.0 / self.value().numel() as f32);
        self.linear_map("mean", mean, move |ctx, upstream| scale(ctx, upstream, share)?.broadcast_to(&shape))
    }

    /// The sums over `axes`, which the result does not have.
    ///
    /// ```
    /// # use backfuse::{Device::Cpu, *};
    /// let x = Var::from_slice(&[1.0f32, 2.0, 3.0, 4.0], &[2, 2], Cpu)?;
    /// assert_eq!(x.sum_axes(&[1])?.value().to_f32_vec()?, [3.0, 7.0]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn sum_axes(&self, axes: &[usize]) -> Result<Var> {
        let (shape, mut sums) = (dims(self.shape()), dims(self.shape()));
        for (index, &axis) in axes.iter().enumerate() {
            if axis >= shape.len() || axes[..index].contains(&axis) {
                let expected = format_args!("different axes of shape {shape:?}");
                return Err(Error::argument("sum", "axes", format_args!("{axes:?}"), expected));
            }
            sums[axis] = 1;
        }
        let others: Dims =
            (0..shape.len()).filter(|axis| !axes.contains(axis)).map(|axis| shape[axis]).collect();
        let with_ones = sums.clone();
        self.linear_map(
            "sum",
            |ctx, x| sum_to(ctx, x, &sums, x.dtype())?.view(&others),
            move |ctx, upstream| reshape(ctx, upstream, &with_ones)?.broadcast_to(&shape),
        )
    }
}
