//! For ops whose products add straight into main gradients.

use backfuse_tensor::Tensor;

use crate::Var;

/// Those of an op's parameters that may have a main gradient by the time of backward.
pub(super) struct Leaves<const N: usize>([Option<Var>; N]);

impl<const N: usize> Leaves<N> {
    /// Keeps no other parameter, whose value could otherwise not be freed.
    pub fn of(parameters: [Option<&Var>; N]) -> Self {
        Leaves(
            parameters.map(|parameter| parameter.filter(|parameter| parameter.as_leaf().is_some()).cloned()),
        )
    }

    pub fn main_grads(&self) -> [Option<Tensor>; N] {
        self.0.each_ref().map(|leaf| leaf.as_ref()?.main_grad())
    }
}
