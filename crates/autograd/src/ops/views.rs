use backfuse_elementwise::{accumulate, contiguous, realize, reshape, sum_to};
use backfuse_tensor::{Dims, Result, dims};

use crate::{Gradient, Var};

impl Var {
    /// The same elements, in row-major order, under another shape. Copies only if no view can do it.
    ///
    /// ```
    /// # use backfuse::{DType::F32, Device::Cpu, *};
    /// let x = Var::full(&[2, 6], 0.0, F32, Cpu)?;
    /// assert_eq!(x.reshape(&[3, 4])?.shape(), [3, 4]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn reshape(&self, shape: &[usize]) -> Result<Var> {
        let original = dims(self.shape());
        self.linear_map(
            "reshape",
            |ctx, x| reshape(ctx, x, shape),
            move |ctx, upstream| reshape(ctx, upstream, &original),
        )
    }

    /// The same values in row-major order with no gaps.
    ///
    /// ```
    /// # use backfuse::{DType::F32, Device::Cpu, *};
    /// let x = Var::full(&[2, 3], 0.0, F32, Cpu)?;
    /// assert_eq!(x.transpose(0, 1)?.contiguous()?.value().strides(), [2, 1]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn contiguous(&self) -> Result<Var> {
        self.linear_map("contiguous", contiguous, |_, upstream| Ok(upstream.clone()))
    }

    /// The same values in a dense buffer of their own, on the same device.
    ///
    /// ```
    /// # use backfuse::{DType::F32, Device::Cpu, *};
    /// let x = Var::full(&[2, 3], 0.0, F32, Cpu)?;
    /// assert!(!x.realize()?.value().shares_storage(x.value()));
    /// # Ok::<(), Error>(())
    /// ```
    pub fn realize(&self) -> Result<Var> {
        self.linear_map("realize", realize, |_, upstream| Ok(upstream.clone()))
    }

    /// Swaps two axes.
    ///
    /// ```
    /// # use backfuse::{Device::Cpu, *};
    /// let x = Var::from_slice(&[1.0f32, 2.0, 3.0, 4.0], &[2, 2], Cpu)?;
    /// assert_eq!(x.transpose(0, 1)?.value().to_f32_vec()?, [1.0, 3.0, 2.0, 4.0]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn transpose(&self, first: usize, second: usize) -> Result<Var> {
        self.linear_map(
            "transpose",
            |_, x| x.transpose(first, second),
            move |_, upstream| upstream.transpose(first, second),
        )
    }

    /// Axis `i` of the result is axis `order[i]` of `self`.
    ///
    /// ```
    /// # use backfuse::{DType::F32, Device::Cpu, *};
    /// let x = Var::full(&[2, 3, 4], 0.0, F32, Cpu)?;
    /// assert_eq!(x.permute(&[2, 0, 1])?.shape(), [4, 2, 3]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn permute(&self, order: &[usize]) -> Result<Var> {
        let mut inverse: Dims = (0..order.len()).collect();
        inverse.sort_by_key(|&axis| order[axis]);
        self.linear_map("permute", |_, x| x.permute(order), move |_, upstream| upstream.permute(&inverse))
    }

    /// Repeats axes of length 1, and adds leading axes, to reach `shape`.
    ///
    /// ```
    /// # use backfuse::{Device::Cpu, *};
    /// let x = Var::from_slice(&[1.0f32, 2.0], &[2], Cpu)?.trainable()?;
    /// x.broadcast_to(&[3, 2])?.sum()?.backward()?;
    /// assert_eq!(x.grad().unwrap().to_f32_vec()?, [3.0, 3.0]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn broadcast_to(&self, shape: &[usize]) -> Result<Var> {
        let original = dims(self.shape());
        self.linear_map(
            "broadcast",
            |_, x| x.broadcast_to(shape),
            move |ctx, upstream| sum_to(ctx, upstream, &original, upstream.dtype()),
        )
    }

    /// `len` positions of `axis`, from `start`.
    ///
    /// ```
    /// # use backfuse::{Device::Cpu, *};
    /// let x = Var::from_slice(&[1.0f32, 2.0, 3.0, 4.0], &[4], Cpu)?;
    /// assert_eq!(x.narrow(0, 1, 2)?.value().to_f32_vec()?, [2.0, 3.0]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn narrow(&self, axis: usize, start: usize, len: usize) -> Result<Var> {
        self.slice(axis, start, len, 1)
    }

    /// `len` positions of `axis`: `start`, `start + step` and so on.
    ///
    /// ```
    /// # use backfuse::{Device::Cpu, *};
    /// let x = Var::from_slice(&[1.0f32, 2.0, 3.0, 4.0], &[4], Cpu)?;
    /// assert_eq!(x.slice(0, 1, 2, 2)?.value().to_f32_vec()?, [2.0, 4.0]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn slice(&self, axis: usize, start: usize, len: usize, step: usize) -> Result<Var> {
        self.linear_map(
            "slice",
            |_, x| x.slice(axis, start, len, step),
            move |_, upstream| {
                let upstream = upstream.clone();
                Ok(Gradient::AddInto(Box::new(move |ctx, total| {
                    accumulate(ctx, &total.slice(axis, start, len, step)?, &upstream)
                })))
            },
        )
    }
}
