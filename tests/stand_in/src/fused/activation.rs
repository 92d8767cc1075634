//! SiLU, GELU and SwiGLU. All compute in F32 and round once.

use super::require_non_empty;
use crate::op::*;

/// GELU's tanh form is `x * sigmoid(GELU_LINEAR * x + GELU_CUBIC * x³)`.
const GELU_LINEAR: f32 = 1.595_769_2;
const GELU_CUBIC: f32 = GELU_LINEAR * 0.044_715;

operator!(
    fn aclnnSilu(input: Tensor, out: Out) {
        forward(input, out, silu)
    }

    fn aclnnSiluBackward(grad_output: Tensor, input: Tensor, grad_input: Out) {
        backward(grad_output, input, grad_input, silu_slope)
    }

    fn aclnnGelu(input: Tensor, out: Out) {
        forward(input, out, |x| x / (1.0 + gelu_odds(x)))
    }

    fn aclnnSwiGlu(x: Tensor, dim: i64, out: Out) {
        let [gate, up] = halves(&x, dim)?;
        out.require_like(&gate)?;
        Ok(kernel(move || {
            out.write(&combine(&gate.read::<f32>()?, &up.read::<f32>()?, |gate, up| silu(gate) * up))
        }))
    }

    fn aclnnSwiGluGrad(y_grad: Tensor, x: Tensor, dim: i64, out: Out) {
        let [gate, up] = halves(&x, dim)?;
        require_non_empty(&x)?;
        y_grad.require_like(&gate)?;
        out.require_like(&x)?;
        let axis = axis_index(dim, x.rank())?;
        let half = gate.shape()[axis];
        let (gate_grad, up_grad) = (out.narrow(axis, 0, half)?, out.narrow(axis, half, half)?);
        Ok(kernel(move || {
            let (dy, gate) = (y_grad.read::<f32>()?, gate.read::<f32>()?);
            let slopes = combine(&gate, &up.read::<f32>()?, |gate, up| silu_slope(gate) * up);
            gate_grad.write(&combine(&slopes, &dy, |slope, dy| slope * dy))?;
            up_grad.write(&combine(&gate, &dy, |gate, dy| silu(gate) * dy))
        }))
    }
);

fn forward(input: Tensor, out: Out, function: impl Fn(f32) -> f32 + Send + Sync + 'static) -> Result<Kernel> {
    input.require_dtype(DType::FLOATS)?;
    out.require_like(&input)?;
    Ok(kernel(move || out.write(&input.read()?.into_iter().map(&function).collect::<Vec<_>>())))
}

fn backward(
    dy: Tensor,
    x: Tensor,
    dx: Out,
    slope: impl Fn(f32) -> f32 + Send + Sync + 'static,
) -> Result<Kernel> {
    x.require_dtype(DType::FLOATS)?;
    dy.require_like(&x)?;
    dx.require_like(&x)?;
    Ok(kernel(move || dx.write(&combine(&x.read::<f32>()?, &dy.read::<f32>()?, |x, dy| slope(x) * dy))))
}

fn halves(x: &Tensor, dim: i64) -> Result<[Tensor; 2]> {
    x.require_dtype(DType::FLOATS)?;
    let axis = axis_index(dim, x.rank())?;
    let size = x.shape().get(axis).unwrap_or(&1);
    require!(size.is_multiple_of(2), "x of shape {:?} is odd along dim {dim}", x.shape());
    Ok([x.narrow(axis, 0, size / 2)?, x.narrow(axis, size / 2, size / 2)?])
}

fn combine(a: &[f32], b: &[f32], function: impl Fn(f32, f32) -> f32) -> Vec<f32> {
    a.iter().zip(b).map(|(&a, &b)| function(a, b)).collect()
}

fn silu(x: f32) -> f32 {
    x / (1.0 + (-x).exp())
}

fn silu_slope(x: f32) -> f32 {
    let sigmoid = 1.0 / (1.0 + (-x).exp());
    sigmoid * (1.0 + x * (1.0 - sigmoid))
}

/// The odds against GELU letting `x` through.
fn gelu_odds(x: f32) -> f32 {
    (-x * (GELU_LINEAR + GELU_CUBIC * x * x)).exp()
}
