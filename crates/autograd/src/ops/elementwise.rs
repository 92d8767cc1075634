use backfuse_elementwise::{add, cast, exp, mean, mul, mul_as, scale, sum, sum_to};
use backfuse_tensor::{Context, DType, Dims, Result, SavedTensor, Tensor, dims};

use crate::{Var, apply};

impl Var {
    /// `self + other`, broadcast against each other.
    pub fn add(&self, other: &Var) -> Result<Var> {
        let shapes = Shapes::of(self, other);
        apply(
            "add",
            [self, other],
            |ctx, [a, b], _| Ok((add(ctx, a, b)?, ())),
            move |ctx, _, upstream, needs| {
                let grad = |input| match shapes.if_broadcast(input, upstream) {
                    None => Ok(upstream.clone()),
                    Some(shape) => sum_to(ctx, upstream, shape, upstream.dtype()),
                };
                Ok([needs[0].then(|| grad(0)).transpose()?, needs[1].then(|| grad(1)).transpose()?])
            },
        )
    }

    /// `self * other`, broadcast against each other.
    pub fn mul(&self, other: &Var) -> Result<Var> {
        let shapes = Shapes::of(self, other);
        apply(
            "mul",
            [self, other],
            |ctx, [a, b], needs| {
                Ok((mul(ctx, a, b)?, [needs[0].then(|| b.save()), needs[1].then(|| a.save())]))
            },
            move |ctx, others, upstream, _| {
                let grad = |input, other: &SavedTensor| {
                    let other = other.get(ctx, "mul")?;
                    match shapes.if_broadcast(input, upstream) {
                        None => mul(ctx, upstream, &other),
                        Some(shape) => {
                            sum_to(ctx, &mul_as(ctx, upstream, &other, DType::F32)?, shape, upstream.dtype())
                        }
                    }
                };
                let grad = |input: usize| others[input].as_ref().map(|other| grad(input, other)).transpose();
                Ok([grad(0)?, grad(1)?])
            },
        )
    }

    /// `self * factor`.
    pub fn scale(&self, factor: f32) -> Result<Var> {
        self.linear_map(
            "scale",
            |ctx, x| scale(ctx, x, factor),
            move |ctx, upstream| scale(ctx, upstream, factor),
        )
    }

    /// e to the power of `self`.
    pub fn exp(&self) -> Result<Var> {
        apply(
            "exp",
            [self],
            |ctx, [x], _| exp(ctx, x).map(|y| (y.clone(), y.save())),
            |ctx, y, upstream, _| Ok([Some(mul(ctx, upstream, &y.get(ctx, "exp")?)?)]),
        )
    }

    /// `self` rounded to `dtype`; `self` itself if it has that dtype.
    pub fn cast(&self, dtype: DType) -> Result<Var> {
        let original = self.dtype();
        let convert =
            |ctx: &Context, x: &Tensor, to| if x.dtype() == to { Ok(x.clone()) } else { cast(ctx, x, to) };
        self.linear_map(
            "cast",
            |ctx, x| convert(ctx, x, dtype),
            move |ctx, upstream| convert(ctx, upstream, original),
        )
    }

    /// The sum of all elements.
    pub fn sum(&self) -> Result<Var> {
        let shape = dims(self.shape());
        self.linear_map("sum", sum, move |_, upstream| upstream.broadcast_to(&shape))
    }

    /// The mean of all elements.
    pub fn mean(&self) -> Result<Var> {
        let (shape, share) = (dims(self.shape()), 1.0 / self.value().numel() as f32);
        self.linear_map("mean", mean, move |ctx, upstream| scale(ctx, upstream, share)?.broadcast_to(&shape))
    }

    /// Records an op that is linear in its one input, so that its backward needs nothing saved.
    pub(super) fn linear_map<G: Into<crate::Gradient>>(
        &self,
        op: &'static str,
        forward: impl FnOnce(&Context, &Tensor) -> Result<Tensor>,
        backward: impl Fn(&Context, &Tensor) -> Result<G> + Send + Sync + 'static,
    ) -> Result<Var> {
        apply(
            op,
            [self],
            |ctx, [x], _| Ok((forward(ctx, x)?, ())),
            move |ctx, _, upstream, _| Ok([Some(backward(ctx, upstream)?)]),
        )
    }
}

/// The shapes of two operands, unless they are equal. Then a graph node has that much less to hold.
struct Shapes(Option<Box<[Dims; 2]>>);

impl Shapes {
    #[inline]
    fn of(a: &Var, b: &Var) -> Shapes {
        Shapes((!a.value().has_shape(b.shape())).then(|| Box::new([dims(a.shape()), dims(b.shape())])))
    }

    /// The shape of this operand, if it was repeated to give `result`'s.
    #[inline]
    fn if_broadcast(&self, operand: usize, result: &Tensor) -> Option<&[usize]> {
        self.0.as_ref().map(|shapes| &shapes[operand][..]).filter(|shape| !result.has_shape(shape))
    }
}
