use backfuse_matmul::{Options, Saved, backward, forward};
use backfuse_tensor::Result;

use crate::{Var, apply};

super::saved_state!(Saved);

impl Var {
    /// `self [.., M, K] · other [.., K, N]`, with broadcast batch axes.
    ///
    /// ```
    /// # use backfuse::{Device::Cpu, *};
    /// let x = Var::from_slice(&[1.0f32, 2.0, 3.0, 4.0], &[2, 2], Cpu)?;
    /// assert_eq!(x.matmul(&x)?.value().to_f32_vec()?, [7.0, 10.0, 15.0, 22.0]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn matmul(&self, other: &Var) -> Result<Var> {
        self.matmul_with(other, Options::default())
    }

    /// [`Var::matmul`] with options.
    ///
    /// ```
    /// # use backfuse::{Device::Cpu, *};
    /// let x = Var::from_slice(&[1.0f32, 2.0, 3.0, 4.0], &[2, 2], Cpu)?;
    /// let square = x.matmul_with(&x, MatmulOptions { allow_tf32: true })?;
    /// assert_eq!(square.value().to_f32_vec()?, [7.0, 10.0, 15.0, 22.0]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn matmul_with(&self, other: &Var, options: Options) -> Result<Var> {
        apply(
            "matmul",
            [self, other],
            |ctx, [a, b], needs| forward(ctx, a, b, options, needs),
            |ctx, saved, upstream, _| backward(ctx, saved, upstream),
        )
    }
}
