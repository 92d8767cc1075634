//! The fused and matrix operators, with the limits, rounding points and traps of Atlas A2.

mod activation;
mod attention;
mod attention_mask;
mod cross_entropy;
mod gemm;
mod grouped_matmul;
mod layer_norm;
mod matmul;
mod rms_norm;
mod rope;
mod sum;
#[cfg(test)]
mod tests;

use crate::op::{Result, Tensor, require};

const VECTOR_CORES: usize = 48;

fn require_non_empty(tensor: &Tensor) -> Result {
    require!(tensor.numel() > 0, "{} is empty: {:?}", tensor.name, tensor.shape());
    Ok(())
}

fn require_dense(tensor: &Tensor) -> Result {
    require!(tensor.is_contiguous(), "{} must be dense, but has strides {:?}", tensor.name, tensor.strides());
    Ok(())
}

fn read_or_fill(tensor: &Option<Tensor>, neutral: f32, len: usize) -> Result<Vec<f32>> {
    tensor.as_ref().map_or_else(|| Ok(vec![neutral; len]), Tensor::read)
}

/// The shape of a norm's statistics: that of `x`, with the normalised last axes set to 1.
fn statistics_shape(x: &Tensor, normalised: &[usize]) -> Result<Vec<usize>> {
    let fits = !normalised.is_empty() && x.shape().ends_with(normalised);
    require!(fits, "{} of shape {:?} does not end in {normalised:?}", x.name, x.shape());
    let mut shape = x.shape().to_vec();
    shape[x.rank() - normalised.len()..].fill(1);
    Ok(shape)
}

/// Refuses the optional arguments that CANN has and the stand-in does not.
macro_rules! require_null {
    ($($argument:ident),+) => {$(
        $crate::op::require!($argument.is_none(), "the stand-in lacks {}: pass NULL", stringify!($argument));
    )+};
}

use require_null;
