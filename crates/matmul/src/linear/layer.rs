//! A layer's parameters, and the shapes that they must have.

use backfuse_tensor::{Check, Error, Result, Tensor};

use super::OP;
use crate::{
    flip,
    grouped::{self, Groups},
};

/// `x · weightᵀ + bias`, plus the adapter's part. All tensors have `x`'s dtype. For groups of rows, the weight and
/// the adapter's matrices have a first axis with one for each group, and there is no bias.
#[derive(Clone, Debug)]
pub struct Layer<T> {
    /// `[out, in]`.
    pub weight: T,
    /// `[out]`.
    pub bias: Option<T>,
    /// A LoRA adapter.
    pub adapter: Option<LowRank<T>>,
}

/// One LoRA adapter for each part of a layer's outputs, such as q, k and v. Part `p` gains `scale · x Aₚᵀ Bₚᵀ`.
#[derive(Clone, Debug)]
pub struct LowRank<T> {
    /// The parts' A, stacked: `[parts · rank, in]`.
    pub a: T,
    /// The parts' B, stacked: `[out, rank]`.
    pub b: T,
    /// LoRA's alpha over its rank.
    pub scale: f32,
    /// The number of outputs of each part. Groups of rows have only one part.
    pub parts: Vec<usize>,
}

/// The gradients of the weight, the bias, A and B; or the main gradients that they are added into.
pub type ForParameters<T> = [Option<T>; 4];

/// With no bias and no adapter.
impl<T> From<T> for Layer<T> {
    fn from(weight: T) -> Layer<T> {
        Layer { weight, bias: None, adapter: None }
    }
}

impl<T> Layer<T> {
    /// The weight, the bias, A and B, in the order of their gradients.
    pub fn parameters(&self) -> [Option<&T>; 4] {
        let adapter = self.adapter.as_ref();
        [Some(&self.weight), self.bias.as_ref(), adapter.map(|low| &low.a), adapter.map(|low| &low.b)]
    }

    /// The same layer of other things.
    pub fn map<U>(&self, convert: impl Fn(&T) -> U) -> Layer<U> {
        let adapter = self.adapter.as_ref().map(|LowRank { a, b, scale, parts }| LowRank {
            a: convert(a),
            b: convert(b),
            scale: *scale,
            parts: parts.clone(),
        });
        Layer { weight: convert(&self.weight), bias: self.bias.as_ref().map(&convert), adapter }
    }
}

/// Each part's first output, and the number of its outputs.
pub(super) fn ranges(parts: &[usize]) -> impl Iterator<Item = (usize, usize)> {
    parts.iter().scan(0, |end, &len| Some((std::mem::replace(end, *end + len), len)))
}

pub(super) fn check(
    check: &Check,
    x: &Tensor,
    layer: &Layer<Tensor>,
    groups: Option<Groups<'_>>,
) -> Result<()> {
    let weight = &layer.weight;
    match groups {
        Some(groups) => {
            check.axes::<3>("weight", weight, "[groups, out, in]")?;
            grouped::check(check, x, &flip(weight)?, groups)?;
        }
        None if matches!(weight.shape(), [_, inputs] if x.shape().last() == Some(inputs)) => {
            check.float("x", x)?
        }
        None => {
            let expected = format_args!("[out, in] for an input of shape {:?}", x.shape());
            return Err(Error::shape(OP, "weight", weight.shape(), expected));
        }
    }
    for (name, parameter) in ["weight", "bias", "a", "b"].into_iter().zip(layer.parameters()) {
        parameter.map_or(Ok(()), |parameter| check.dtype(name, parameter, x.dtype()))?;
    }
    let (stack, &[outputs, inputs]) = weight.shape().split_last_chunk().expect("it has been checked");
    if let Some(bias) = &layer.bias {
        check.require(groups.is_none(), "bias", bias, "none for groups of rows")?;
        check.shape("bias", bias, &[outputs])?;
    }
    let Some(LowRank { a, b, scale, parts }) = &layer.adapter else { return Ok(()) };
    let (_, rank) = check.last_axis("b", b)?;
    check.require(rank > 0, "b", b, "a rank of at least 1")?;
    check.shape("b", b, &[stack, &[outputs, rank]].concat())?;
    let total = parts.iter().copied().fold(0, usize::saturating_add);
    let fits = total == outputs && (parts.len() == 1 || parts.len() > 1 && groups.is_none());
    let expected = format_args!("sizes that add up to {outputs}, and only one for groups of rows");
    check.option(fits, "parts", format_args!("{parts:?}"), expected)?;
    check.shape("a", a, &[stack, &[parts.len().saturating_mul(rank), inputs]].concat())?;
    check.option(scale.is_finite(), "scale", scale, "a finite number")
}
