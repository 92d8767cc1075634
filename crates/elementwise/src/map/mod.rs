//! Formulas applied element by element.

mod ascend;
mod cpu;
pub mod cuda;
pub mod functions;

use std::{borrow::Cow, cmp::Reverse};

use backfuse_aclnn::Queue;
use backfuse_tensor::{Backend, Context, DType, Dims, Result, Tensor, Walk, broadcast_shapes};

/// A smaller operand is read as it lies, even if that is transposed.
const FEWEST_TO_STRAIGHTEN: usize = 1 << 13;

/// What is written, given the operands `a` and `b`. Device code knows a formula by its discriminant.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
enum Formula {
    Constant,
    Copy,
    /// `a` times the constant.
    Scale,
    Exp,
    Log,
    Tanh,
    Sigmoid,
    LogSigmoid,
    /// Between the two constants.
    Clamp,
    // Those from here on read `b`.
    Add,
    Mul,
    Sub,
    Div,
    Minimum,
    /// The derivative of `Minimum` by `a`.
    MinimumSlope,
    // `b` times the derivative of the named formula at `a`.
    TanhBackward,
    SigmoidBackward,
    LogSigmoidBackward,
    ClampBackward,
}

/// When a write happens. An accelerator decides for itself, so that the host need not wait.
#[derive(Clone, Copy, Debug, PartialEq)]
enum When {
    Always = 0,
    UnlessFaulted = 1,
    IfFaulted = 2,
    /// Unless `b`, a single number, is 1.
    UnlessOne = 3,
}

/// `out = formula(a, b)`. An absent operand stands for `out` itself.
#[derive(Clone, Copy)]
struct Map<'a> {
    formula: Formula,
    constants: [f32; 2],
    when: When,
    operands: [Option<&'a Tensor>; 2],
}

/// A contiguous copy of `input`, rounded to `dtype`. Integers keep their dtype.
pub fn cast(ctx: &Context, input: &Tensor, dtype: DType) -> Result<Tensor> {
    let out = ctx.empty(input.shape(), dtype)?;
    copy(ctx, &out, input).map(|()| out)
}

/// A new tensor with `value` everywhere.
pub fn full(ctx: &Context, shape: &[usize], dtype: DType, value: f32) -> Result<Tensor> {
    let out = ctx.empty(shape, dtype)?;
    fill(ctx, &out, value).map(|()| out)
}

/// Overwrites `out` with `value`.
pub fn fill(ctx: &Context, out: &Tensor, value: f32) -> Result<()> {
    Map { constants: [value; 2], ..Map::new(Formula::Constant, [None; 2]) }.update(ctx, "fill", out)
}

/// Overwrites `out` with `input`, broadcast to it and rounded to its dtype.
pub fn copy(ctx: &Context, out: &Tensor, input: &Tensor) -> Result<()> {
    Map::new(Formula::Copy, [Some(input), None]).update(ctx, "copy", out)
}

/// `out *= factor`, broadcast to it. A single factor of 1 costs no pass over `out`.
pub fn mul_assign(ctx: &Context, out: &Tensor, factor: &Tensor) -> Result<()> {
    let when = if factor.numel() == 1 { When::UnlessOne } else { When::Always };
    Map { when, ..Map::new(Formula::Mul, [None, Some(factor)]) }.update(ctx, "mul_assign", out)
}

/// `out += addend`, broadcast to it. Does nothing while the device has an unreported bad index.
pub fn accumulate(ctx: &Context, out: &Tensor, addend: &Tensor) -> Result<()> {
    Map { when: When::UnlessFaulted, ..Map::new(Formula::Add, [None, Some(addend)]) }.update(
        ctx,
        "accumulate",
        out,
    )
}

/// Zeroes `out` if the device has an unreported bad index: [`accumulate`] for a first addend.
pub fn discard_if_faulted(ctx: &Context, out: &Tensor) -> Result<()> {
    match ctx.backend() {
        Backend::Cpu => Ok(()),
        _ => Map { when: When::IfFaulted, ..Map::new(Formula::Constant, [None; 2]) }.update(
            ctx,
            "accumulate",
            out,
        ),
    }
}

impl<'a> Map<'a> {
    #[inline]
    fn new(formula: Formula, operands: [Option<&'a Tensor>; 2]) -> Self {
        Map { formula, constants: [0.0; 2], when: When::Always, operands }
    }

    /// Runs into a new tensor.
    #[inline]
    fn produce(&self, ctx: &Context, shape: &[usize], dtype: DType) -> Result<Tensor> {
        let mut out = ctx.empty(shape, dtype)?;
        match ctx.backend() {
            Backend::Cpu if out.numel() < FEWEST_TO_STRAIGHTEN => cpu::run(self, out.write_owned()?)?,
            _ => self.run(ctx, &out)?,
        }
        Ok(out)
    }

    /// Checks and runs a write to a tensor of the caller's, with at most one operand.
    fn update(&self, ctx: &Context, op: &'static str, out: &Tensor) -> Result<()> {
        let check = ctx.begin(op, out);
        check.writable("out", out)?;
        let Some(input) = self.operands[0].or(self.operands[1]) else {
            return check.float("out", out).and_then(|()| self.run(ctx, out));
        };
        if self.formula != Formula::Copy || input.dtype() != out.dtype() {
            check.float("input", input)?;
            check.float("out", out)?;
        }
        check.require(input.dtype() != DType::Bool, "input", input, "numbers")?;
        let fits = input.has_shape(out.shape())
            || broadcast_shapes(input.shape(), out.shape()).as_deref() == Some(out.shape());
        check.require(fits, "input", input, format_args!("a shape that broadcasts to {:?}", out.shape()))?;
        if !input.shares_storage(out) {
            return self.run(ctx, out);
        }
        // Otherwise an element could be overwritten before it is read.
        let snapshot = cast(ctx, input, input.dtype())?;
        Map { operands: self.operands.map(|operand| operand.and(Some(&snapshot))), ..*self }.run(ctx, out)
    }

    #[inline]
    fn run(&self, ctx: &Context, out: &Tensor) -> Result<()> {
        if out.numel() < FEWEST_TO_STRAIGHTEN || self.copies_bits(out) || !out.is_contiguous() {
            return self.run_as_given(ctx, out);
        }
        // A tiled copy and a pass along rows take less time than one pass across them.
        let straightened = |operand: Option<&Tensor>| match operand {
            Some(operand)
                if operand.has_shape(out.shape())
                    && transposes(&Walk::new(
                        out.shape(),
                        [out.strides(), operand.strides(), out.strides()],
                    )) =>
            {
                cast(ctx, operand, operand.dtype()).map(Some)
            }
            _ => Ok(None),
        };
        let copies = [straightened(self.operands[0])?, straightened(self.operands[1])?];
        let operands = [0, 1].map(|which| copies[which].as_ref().or(self.operands[which]));
        Map { operands, ..*self }.run_as_given(ctx, out)
    }

    #[inline]
    fn copies_bits(&self, out: &Tensor) -> bool {
        self.formula == Formula::Copy && self.operands[0].is_some_and(|input| input.dtype() == out.dtype())
    }

    #[inline]
    fn run_as_given(&self, ctx: &Context, out: &Tensor) -> Result<()> {
        match ctx.backend() {
            Backend::Cpu => cpu::run(self, out.write()?),
            Backend::Cuda(_) if out.numel() == 0 => Ok(()),
            Backend::Cuda(stream) => cuda::run(stream, self, out, &self.walk(out)?),
            Backend::Ascend(stream) => ascend::run(Queue::new(ctx, stream), self, out),
        }
    }

    /// Whether the elements of `out` and of each operand lie side by side, in the same order.
    #[inline]
    fn is_flat(&self, out: &Tensor) -> bool {
        // An operand that broadcasts to `out` and has as many elements repeats none.
        let is_flat = |tensor: &Tensor| tensor.is_contiguous() && tensor.numel() == out.numel();
        is_flat(out) && self.operands.iter().all(|operand| operand.is_none_or(is_flat))
    }

    /// Over `out`, `a` and `b`, in the order of `out`'s addresses.
    fn walk(&self, out: &Tensor) -> Result<Walk<3>> {
        let (shape, out) = (out.shape(), out.strides());
        let strides = |operand: Option<&'a Tensor>| match operand {
            None => Ok(Cow::Borrowed(out)),
            Some(operand) if operand.shape() == shape => Ok(Cow::Borrowed(operand.strides())),
            Some(operand) => {
                operand.layout().broadcast_to(shape).map(|layout| layout.strides().to_vec().into())
            }
        };
        let (a, b) = (strides(self.operands[0])?, strides(self.operands[1])?);
        if out.is_sorted_by(|outer, inner| outer >= inner) {
            return Ok(Walk::new(shape, [out, &a, &b]));
        }
        let mut order: Dims = (0..shape.len()).collect();
        order.sort_by_key(|&axis| Reverse(out[axis]));
        let sorted = |dims: &[usize]| order.iter().map(|&axis| dims[axis]).collect::<Dims>();
        Ok(Walk::new(&sorted(shape), [&sorted(out), &sorted(&a), &sorted(&b)]))
    }
}

/// Whether the dense rows of `out` are the dense columns of `a`, and both are long enough for tiles.
fn transposes(walk: &Walk<3>) -> bool {
    matches!(walk.axes(), [(8.., [1, (2..), _]), (4.., [_, 1, _]), ..])
}
