//! What `candle_nn` has no trainable form of, composed from candle's own ops. The benchmark uses it too.

use candle_core::{D, DType, Device, Result, Tensor};

/// Attention of `[q, k, v]`.
pub fn sdpa(inputs: &[Tensor], mask: Option<&Tensor>, scale: f32, softcap: Option<f64>) -> Result<Tensor> {
    let (batch, heads, ..) = inputs[0].dims4()?;
    let repeat = |input: &Tensor| match input.dims4()? {
        (_, own, ..) if own == heads => input.contiguous(),
        (_, own, len, size) => input
            .unsqueeze(2)?
            .broadcast_as((batch, own, heads / own, len, size))?
            .reshape((batch, heads, len, size)),
    };
    let mut scores = (repeat(&inputs[0])?.matmul(&repeat(&inputs[1])?.t()?)? * f64::from(scale))?;
    if let Some(cap) = softcap {
        scores = ((scores / cap)?.tanh()? * cap)?;
    }
    if let Some(mask) = mask {
        scores = scores.broadcast_add(&mask.to_dtype(scores.dtype())?)?;
    }
    candle_nn::ops::softmax(&scores, D::Minus1)?.matmul(&repeat(&inputs[2])?)
}

/// The last query sees the last key.
pub fn causal_mask(queries: usize, keys: usize, device: &Device) -> Result<Tensor> {
    let bias = |at: usize| if at % keys + queries > at / keys + keys { f32::NEG_INFINITY } else { 0.0 };
    Tensor::from_iter((0..queries * keys).map(bias), device)?.reshape((queries, keys))
}

/// The norm of the difference, over that of `expected`.
pub fn relative_error(got: &Tensor, expected: &Tensor) -> Result<f64> {
    let widen = |tensor: &Tensor| tensor.detach().to_device(&Device::Cpu)?.to_dtype(DType::F64);
    let norm = |tensor: Tensor| tensor.sqr()?.sum_all()?.to_scalar::<f64>().map(f64::sqrt);
    Ok(norm((widen(got)? - widen(expected)?)?)? / norm(widen(expected)?)?.max(f64::MIN_POSITIVE))
}
