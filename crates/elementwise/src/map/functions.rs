//! Arithmetic and functions that give a new tensor. Two operands are broadcast against each other.

use backfuse_tensor::{Context, DType, Error, Result, Tensor, broadcast_shapes};

use super::{Formula, Map};

/// `a + b`.
pub fn add(ctx: &Context, a: &Tensor, b: &Tensor) -> Result<Tensor> {
    binary(ctx, "add", Formula::Add, [a, b], None)
}

/// `a - b`.
pub fn sub(ctx: &Context, a: &Tensor, b: &Tensor) -> Result<Tensor> {
    binary(ctx, "sub", Formula::Sub, [a, b], None)
}

/// `a * b`.
pub fn mul(ctx: &Context, a: &Tensor, b: &Tensor) -> Result<Tensor> {
    binary(ctx, "mul", Formula::Mul, [a, b], None)
}

/// As [`mul`], for operands of any float dtypes, rounded to `dtype`.
pub fn mul_as(ctx: &Context, a: &Tensor, b: &Tensor, dtype: DType) -> Result<Tensor> {
    binary(ctx, "mul", Formula::Mul, [a, b], Some(dtype))
}

/// `a / b`.
pub fn div(ctx: &Context, a: &Tensor, b: &Tensor) -> Result<Tensor> {
    binary(ctx, "div", Formula::Div, [a, b], None)
}

/// As [`div`], for operands of any float dtypes, rounded to `dtype`.
pub fn div_as(ctx: &Context, a: &Tensor, b: &Tensor, dtype: DType) -> Result<Tensor> {
    binary(ctx, "div", Formula::Div, [a, b], Some(dtype))
}

/// The smaller of `a` and `b`; NaN if either is.
pub fn minimum(ctx: &Context, a: &Tensor, b: &Tensor) -> Result<Tensor> {
    binary(ctx, "minimum", Formula::Minimum, [a, b], None)
}

/// The derivative of [`minimum`] by `a`: 1, 0, or ½ on a tie, as in PyTorch.
pub fn minimum_slope(ctx: &Context, a: &Tensor, b: &Tensor) -> Result<Tensor> {
    binary(ctx, "minimum", Formula::MinimumSlope, [a, b], None)
}

/// `input * factor`.
pub fn scale(ctx: &Context, input: &Tensor, factor: f32) -> Result<Tensor> {
    unary(ctx, "scale", Formula::Scale, [factor; 2], input)
}

/// e to the power of `input`.
pub fn exp(ctx: &Context, input: &Tensor) -> Result<Tensor> {
    unary(ctx, "exp", Formula::Exp, [0.0; 2], input)
}

/// A function whose derivative is computed from its input, since a rounded output would lose it in the tails.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Function {
    /// The natural logarithm.
    Log,
    /// The hyperbolic tangent.
    Tanh,
    /// `1 / (1 + exp(-x))`.
    Sigmoid,
    /// The logarithm of the sigmoid, accurate in both tails.
    LogSigmoid,
    /// The nearest number from the first to the second. An input on a limit passes its gradient.
    Clamp(f32, f32),
}

impl Function {
    /// Its name in errors.
    pub fn name(self) -> &'static str {
        self.formulas().0
    }

    /// The function of each element.
    pub fn forward(self, ctx: &Context, input: &Tensor) -> Result<Tensor> {
        let (op, formula, _) = self.formulas();
        unary(ctx, op, formula, self.constants()?, input)
    }

    /// `upstream` times the derivative at `input`.
    pub fn backward(self, ctx: &Context, input: &Tensor, upstream: &Tensor) -> Result<Tensor> {
        let (op, _, formula) = self.formulas();
        let check = ctx.begin(op, input);
        check.float("input", input)?;
        check.like("upstream", upstream, input)?;
        let operands = if self == Function::Log { [upstream, input] } else { [input, upstream] };
        let map = Map { constants: self.constants()?, ..Map::new(formula, operands.map(Some)) };
        map.produce(ctx, input.shape(), input.dtype())
    }

    fn formulas(self) -> (&'static str, Formula, Formula) {
        match self {
            Function::Log => ("log", Formula::Log, Formula::Div),
            Function::Tanh => ("tanh", Formula::Tanh, Formula::TanhBackward),
            Function::Sigmoid => ("sigmoid", Formula::Sigmoid, Formula::SigmoidBackward),
            Function::LogSigmoid => ("log_sigmoid", Formula::LogSigmoid, Formula::LogSigmoidBackward),
            Function::Clamp(..) => ("clamp", Formula::Clamp, Formula::ClampBackward),
        }
    }

    fn constants(self) -> Result<[f32; 2]> {
        match self {
            Function::Clamp(low, high) if low <= high => Ok([low, high]),
            Function::Clamp(low, high) => {
                Err(Error::argument("clamp", "limits", format_args!("{low} and {high}"), "the lower first"))
            }
            _ => Ok([0.0; 2]),
        }
    }
}

fn unary(
    ctx: &Context,
    op: &'static str,
    formula: Formula,
    constants: [f32; 2],
    input: &Tensor,
) -> Result<Tensor> {
    let check = ctx.begin(op, input);
    check.float("input", input)?;
    Map { constants, ..Map::new(formula, [Some(input), None]) }.produce(ctx, input.shape(), input.dtype())
}

#[inline]
fn binary(
    ctx: &Context,
    op: &'static str,
    formula: Formula,
    [a, b]: [&Tensor; 2],
    dtype: Option<DType>,
) -> Result<Tensor> {
    let check = ctx.begin(op, a);
    check.float("a", a)?;
    match dtype {
        Some(dtype) => {
            check.float("b", b)?;
            check.option(dtype.is_float(), "dtype", dtype, "f32, bf16 or f16")?;
        }
        None => check.dtype("b", b, a.dtype())?,
    }
    let mismatch =
        || Error::shape(op, "b", b.shape(), format_args!("one that broadcasts with {:?}", a.shape()));
    let shape = if a.has_shape(b.shape()) {
        a.shape()
    } else {
        &broadcast_shapes(a.shape(), b.shape()).ok_or_else(mismatch)?
    };
    Map::new(formula, [Some(a), Some(b)]).produce(ctx, shape, dtype.unwrap_or(a.dtype()))
}
