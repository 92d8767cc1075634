use backfuse_elementwise::{
    Function, add, cast, div, div_as, exp, minimum, minimum_slope, mul, mul_as, round_to_integers, scale,
    sub, sum_to,
};
use backfuse_tensor::{Context, DType, Dims, Result, SavedTensor, Tensor, dims};

use crate::{Var, apply};

impl Var {
    /// `self + other`, broadcast against each other.
    ///
    /// ```
    /// # use backfuse::{Device::Cpu, *};
    /// let x = Var::from_slice(&[1.0f32, 2.0, 3.0, 4.0], &[2, 2], Cpu)?;
    /// let bias = Var::from_slice(&[10.0f32, 20.0], &[2], Cpu)?;
    /// assert_eq!(x.add(&bias)?.value().to_f32_vec()?, [11.0, 22.0, 13.0, 24.0]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn add(&self, other: &Var) -> Result<Var> {
        let shapes = Shapes::of(self, other);
        apply(
            "add",
            [self, other],
            |ctx, [a, b], _| Ok((add(ctx, a, b)?, ())),
            move |ctx, _, upstream, needs| shapes.pass_on(ctx, upstream, needs),
        )
    }

    /// `self * other`, broadcast against each other.
    ///
    /// ```
    /// # use backfuse::{Device::Cpu, *};
    /// let x = Var::from_slice(&[2.0f32, 3.0], &[2], Cpu)?.trainable()?;
    /// x.mul(&x)?.sum()?.backward()?;
    /// assert_eq!(x.grad().unwrap().to_f32_vec()?, [4.0, 6.0]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn mul(&self, other: &Var) -> Result<Var> {
        let shapes = Shapes::of(self, other);
        apply(
            "mul",
            [self, other],
            |ctx, [a, b], needs| {
                Ok((mul(ctx, a, b)?, [needs[0].then(|| b.save()), needs[1].then(|| a.save())]))
            },
            move |ctx, others, upstream, _| {
                let grad =
                    |input, other: &SavedTensor| shapes.chain(ctx, input, upstream, &other.get(ctx, "mul")?);
                let grad = |input: usize| others[input].as_ref().map(|other| grad(input, other)).transpose();
                Ok([grad(0)?, grad(1)?])
            },
        )
    }

    /// `self - other`, broadcast against each other.
    ///
    /// ```
    /// # use backfuse::{Device::Cpu, *};
    /// let x = Var::from_slice(&[5.0f32, 7.0], &[2], Cpu)?;
    /// assert_eq!(x.sub(&x.mean()?)?.value().to_f32_vec()?, [-1.0, 1.0]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn sub(&self, other: &Var) -> Result<Var> {
        let shapes = Shapes::of(self, other);
        apply(
            "sub",
            [self, other],
            |ctx, [a, b], _| Ok((sub(ctx, a, b)?, ())),
            move |ctx, _, upstream, needs| {
                let [by_a, by_b] = shapes.pass_on(ctx, upstream, needs)?;
                Ok([by_a, by_b.map(|by_b| scale(ctx, &by_b, -1.0)).transpose()?])
            },
        )
    }

    /// `self / other`, broadcast against each other.
    ///
    /// ```
    /// # use backfuse::{Device::Cpu, *};
    /// let x = Var::from_slice(&[1.0f32, 3.0], &[2], Cpu)?;
    /// assert_eq!(x.div(&x.sum()?)?.value().to_f32_vec()?, [0.25, 0.75]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn div(&self, other: &Var) -> Result<Var> {
        let shapes = Shapes::of(self, other);
        apply(
            "div",
            [self, other],
            |ctx, [a, b], needs| Ok((div(ctx, a, b)?, (needs[1].then(|| a.save()), b.save()))),
            move |ctx, (a, b), upstream, needs| {
                let (b, dtype) = (b.get(ctx, "div")?, upstream.dtype());
                let share = div_as(ctx, upstream, &b, DType::F32)?;
                let by_b = |a: &SavedTensor| {
                    let terms = mul(ctx, &share, &div_as(ctx, &a.get(ctx, "div")?, &b, DType::F32)?)?;
                    scale(ctx, &shapes.unbroadcast(ctx, 1, terms, dtype)?, -1.0)
                };
                let by_b = a.as_ref().map(by_b).transpose()?;
                Ok([needs[0].then(|| shapes.unbroadcast(ctx, 0, share, dtype)).transpose()?, by_b])
            },
        )
    }

    /// The smaller of `self` and `other`, broadcast against each other. On a tie each gets half the gradient.
    ///
    /// ```
    /// # use backfuse::{DType::F32, Device::Cpu, *};
    /// let x = Var::from_slice(&[1.0f32, 2.0, 3.0], &[3], Cpu)?.trainable()?;
    /// x.minimum(&Var::full(&[], 2.0, F32, Cpu)?)?.sum()?.backward()?;
    /// assert_eq!(x.grad().unwrap().to_f32_vec()?, [1.0, 0.5, 0.0]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn minimum(&self, other: &Var) -> Result<Var> {
        let shapes = Shapes::of(self, other);
        apply(
            "minimum",
            [self, other],
            |ctx, [a, b], _| Ok((minimum(ctx, a, b)?, [a.save(), b.save()])),
            move |ctx, saved, upstream, needs| {
                let inputs = [saved[0].get(ctx, "minimum")?, saved[1].get(ctx, "minimum")?];
                let grad = |own: usize| {
                    shapes.chain(ctx, own, upstream, &minimum_slope(ctx, &inputs[own], &inputs[1 - own])?)
                };
                Ok([needs[0].then(|| grad(0)).transpose()?, needs[1].then(|| grad(1)).transpose()?])
            },
        )
    }

    /// The natural logarithm.
    ///
    /// ```
    /// # use backfuse::{DType::F32, Device::Cpu, *};
    /// let x = Var::full(&[], 2.0, F32, Cpu)?;
    /// assert!((x.log()?.item()? - 2f32.ln()).abs() < 1e-4);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn log(&self) -> Result<Var> {
        self.function(Function::Log)
    }

    /// The hyperbolic tangent.
    ///
    /// ```
    /// # use backfuse::{DType::F32, Device::Cpu, *};
    /// let x = Var::full(&[], 0.5, F32, Cpu)?;
    /// assert!((x.tanh()?.item()? - 0.5f32.tanh()).abs() < 1e-4);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn tanh(&self) -> Result<Var> {
        self.function(Function::Tanh)
    }

    /// `1 / (1 + exp(-self))`.
    ///
    /// ```
    /// # use backfuse::{DType::F32, Device::Cpu, *};
    /// let x = Var::full(&[], 0.0, F32, Cpu)?;
    /// assert!((x.sigmoid()?.item()? - 0.5).abs() < 1e-4);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn sigmoid(&self) -> Result<Var> {
        self.function(Function::Sigmoid)
    }

    /// The logarithm of the sigmoid, accurate in both tails.
    ///
    /// ```
    /// # use backfuse::{DType::F32, Device::Cpu, *};
    /// let x = Var::full(&[], -200.0, F32, Cpu)?;
    /// assert!((x.log_sigmoid()?.item()? + 200.0).abs() < 1e-4);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn log_sigmoid(&self) -> Result<Var> {
        self.function(Function::LogSigmoid)
    }

    /// The nearest number from `low` to `high`. A value on a limit passes its gradient.
    ///
    /// ```
    /// # use backfuse::{Device::Cpu, *};
    /// let x = Var::from_slice(&[-3.0f32, 0.5, 3.0], &[3], Cpu)?;
    /// assert_eq!(x.clamp(-1.0, 1.0)?.value().to_f32_vec()?, [-1.0, 0.5, 1.0]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn clamp(&self, low: f32, high: f32) -> Result<Var> {
        self.function(Function::Clamp(low, high))
    }

    fn function(&self, function: Function) -> Result<Var> {
        apply(
            function.name(),
            [self],
            |ctx, [x], _| Ok((function.forward(ctx, x)?, x.save())),
            move |ctx, x, upstream, _| {
                Ok([Some(function.backward(ctx, &x.get(ctx, function.name())?, upstream)?)])
            },
        )
    }

    /// `self * factor`.
    ///
    /// ```
    /// # use backfuse::{Device::Cpu, *};
    /// let x = Var::from_slice(&[1.0f32, 2.0], &[2], Cpu)?;
    /// assert_eq!(x.scale(0.5)?.value().to_f32_vec()?, [0.5, 1.0]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn scale(&self, factor: f32) -> Result<Var> {
        self.linear_map(
            "scale",
            |ctx, x| scale(ctx, x, factor),
            move |ctx, upstream| scale(ctx, upstream, factor),
        )
    }

    /// e to the power of `self`.
    ///
    /// ```
    /// # use backfuse::{DType::F32, Device::Cpu, *};
    /// let x = Var::full(&[], 1.0, F32, Cpu)?;
    /// assert!((x.exp()?.item()? - std::f32::consts::E).abs() < 1e-4);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn exp(&self) -> Result<Var> {
        apply(
            "exp",
            [self],
            |ctx, [x], _| exp(ctx, x).map(|y| (y.clone(), y.save())),
            |ctx, y, upstream, _| Ok([Some(mul(ctx, upstream, &y.get(ctx, "exp")?)?)]),
        )
    }

    /// `self` rounded to `dtype`; `self` itself if it has that dtype.
    ///
    /// ```
    /// # use backfuse::{DType::F32, DType::Bf16, Device::Cpu, *};
    /// let x = Var::full(&[], 257.0, F32, Cpu)?;
    /// assert_eq!(x.cast(Bf16)?.item()?, 256.0);
    /// # Ok::<(), Error>(())
    /// ```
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

    /// The nearest integers, ties to even, as i16, i32 or i64. They have no gradient. A NaN, or a number that
    /// `dtype` cannot hold, is an error.
    ///
    /// ```
    /// # use backfuse::{Device::Cpu, *};
    /// let x = Var::from_slice(&[0.5f32, 1.5, -2.7], &[3], Cpu)?;
    /// assert_eq!(x.round_to_integers(DType::I32)?.to_vec::<i32>()?, [0, 2, -3]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn round_to_integers(&self, dtype: DType) -> Result<Tensor> {
        round_to_integers(&Context::current(self.device())?, self.value(), dtype)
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

    /// The operand's gradient in `dtype`, from a term for each element of the result.
    #[inline]
    fn unbroadcast(&self, ctx: &Context, operand: usize, terms: Tensor, dtype: DType) -> Result<Tensor> {
        match self.if_broadcast(operand, &terms) {
            Some(shape) => sum_to(ctx, &terms, shape, dtype),
            None if terms.dtype() == dtype => Ok(terms),
            None => cast(ctx, &terms, dtype),
        }
    }

    /// The wanted gradients of a sum's operands.
    #[inline(always)]
    fn pass_on(&self, ctx: &Context, upstream: &Tensor, needs: [bool; 2]) -> Result<[Option<Tensor>; 2]> {
        let grad = |operand| self.unbroadcast(ctx, operand, upstream.clone(), upstream.dtype());
        Ok([needs[0].then(|| grad(0)).transpose()?, needs[1].then(|| grad(1)).transpose()?])
    }

    /// The operand's gradient, given the result's derivative by it. Terms are summed before they are rounded.
    #[inline]
    fn chain(&self, ctx: &Context, operand: usize, upstream: &Tensor, slope: &Tensor) -> Result<Tensor> {
        match self.if_broadcast(operand, upstream) {
            Some(shape) => sum_to(ctx, &mul_as(ctx, upstream, slope, DType::F32)?, shape, upstream.dtype()),
            None => mul(ctx, upstream, slope),
        }
    }
}
