//! The products of a mixture-of-experts layer: each group of consecutive rows meets a matrix of its own.
//! The groups' sizes stay on the device.

mod ascend;
mod cpu;
pub(crate) mod cuda;
mod groups;

pub use groups::{Groups, GroupsOf};

use backfuse_aclnn::Queue;
use backfuse_cuda::Source;
use backfuse_elementwise::{contiguous, copy};
use backfuse_tensor::{Backend, Check, Context, DType, Error, Layout, Result, SavedTensor, Tensor, dims};

use crate::flip;

const OP: &str = "grouped_matmul";

const MOST_GROUPS: usize = 1 << 16;

/// What [`backward`] needs. Each input is kept only for the other's gradient.
pub struct Saved {
    inputs: [Option<SavedTensor>; 2],
    groups: GroupsOf<SavedTensor>,
    out_shape: [usize; 2],
    dtype: DType,
    /// Whether the weight's columns are dense, as when it is a stack of linear layers' transposed weights.
    weight_transposed: bool,
}

/// `x [rows, K]`, sorted by group, times `weight [groups, K, N]`. A transposed view of a weight
/// `[groups, N, K]` needs no copy. `needs` says which gradients are wanted.
pub fn forward(
    ctx: &Context,
    x: &Tensor,
    weight: &Tensor,
    groups: Groups<'_>,
    needs: [bool; 2],
) -> Result<(Tensor, Saved)> {
    check(&ctx.begin(OP, x), x, weight, groups)?;
    let saved = Saved {
        inputs: [needs[1].then(|| x.save()), needs[0].then(|| weight.save())],
        groups: groups.save(),
        out_shape: [x.shape()[0], weight.shape()[2]],
        dtype: x.dtype(),
        weight_transposed: has_dense_columns(weight),
    };
    Ok((Pass::new(ctx, x, weight, Some(groups))?.run(ctx)?, saved))
}

pub(crate) fn check(check: &Check, x: &Tensor, weight: &Tensor, groups: Groups<'_>) -> Result<()> {
    check.float("x", x)?;
    check.dtype("weight", weight, x.dtype())?;
    let ([rows, depth], [count, _, cols]) =
        (check.axes("x", x, "[rows, K]")?, check.axes("weight", weight, "[groups, K, N]")?);
    check.shape("weight", weight, &[count, depth, cols])?;
    check.require(rows.max(depth) < 1 << 30, "x", x, "axes below 2^30")?;
    check.require(
        count <= MOST_GROUPS && cols < 1 << 30,
        "weight",
        weight,
        "at most 65536 groups and axes below 2^30",
    )?;
    check.indices("groups", groups.tensor())?;
    check.shape("groups", groups.tensor(), &[count])
}

impl Saved {
    /// Fails if [`backward`] would refuse.
    pub fn check(&self) -> Result<()> {
        self.inputs.iter().flatten().chain([self.groups.tensor()]).try_for_each(|saved| saved.check(OP))
    }
}

/// The gradients of `x` and `weight` that [`forward`] was told are wanted. An empty group's is zero.
pub fn backward(ctx: &Context, saved: &Saved, upstream: &Tensor) -> Result<[Option<Tensor>; 2]> {
    let check = ctx.begin("grouped_matmul_backward", upstream);
    check.shape("upstream", upstream, &saved.out_shape)?;
    check.dtype("upstream", upstream, saved.dtype)?;
    let (groups, upstream) = (saved.groups.get(ctx, OP)?, &with_dense_rows(ctx, upstream)?);
    let product =
        |left: &Tensor, right: &Tensor| Pass::new(ctx, left, right, Some(groups.as_ref()))?.run(ctx);
    let grad_x = |weight: &SavedTensor| product(upstream, &flip(&weight.get(ctx, OP)?)?);
    let grad_weight = |x: &SavedTensor| match saved.weight_transposed {
        // Laid out as the weight is.
        true => flip(&product(upstream, &x.get(ctx, OP)?)?),
        false => product(&x.get(ctx, OP)?, upstream),
    };
    Ok([
        saved.inputs[1].as_ref().map(grad_x).transpose()?,
        saved.inputs[0].as_ref().map(grad_weight).transpose()?,
    ])
}

/// What the groups divide. Device code knows a form by its discriminant.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Form {
    /// `out[rows of g] = left[rows of g] · right[g]`.
    Rows,
    /// The same with `right[g]ᵀ`.
    RowsTransposed,
    /// `out[g] = left[rows of g]ᵀ · right[rows of g]`.
    Depth,
}

/// One product. Its tensors have dense rows, and `out` has no gaps.
pub(crate) struct Pass {
    form: Form,
    left: Tensor,
    right: Tensor,
    out: Tensor,
    /// Contiguous. Without them, all rows are one group.
    groups: Option<GroupsOf<Tensor>>,
    /// Two more operands, laid out as the first two, whose product joins the sums.
    second: Option<[Tensor; 2]>,
    bias: Option<Tensor>,
    /// Device code that joins the two halves of each row of `out`, and where its result goes.
    gate: Option<(&'static Source, Tensor)>,
}

impl Pass {
    /// A `right` with three axes has a matrix for each group. Given groups, one with two has the same rows as `left`.
    pub fn new(ctx: &Context, left: &Tensor, right: &Tensor, groups: Option<Groups<'_>>) -> Result<Pass> {
        let (cols, [rows, depth]) = (right.shape()[right.rank() - 1], [0, 1].map(|axis| left.shape()[axis]));
        let (form, right, shape): (_, _, &[usize]) = match groups {
            Some(groups) if right.rank() == 2 => {
                (Form::Depth, right, &[groups.tensor().numel(), depth, cols])
            }
            _ if has_dense_columns(right) => (Form::RowsTransposed, &flip(right)?, &[rows, cols]),
            _ => (Form::Rows, right, &[rows, cols]),
        };
        let groups = groups.map(|groups| Ok(groups.with(contiguous(ctx, groups.tensor())?)));
        Ok(Pass {
            form,
            left: with_dense_rows(ctx, left)?,
            right: with_dense_rows(ctx, right)?,
            out: ctx.empty(shape, left.dtype())?,
            groups: groups.transpose()?,
            second: None,
            bias: None,
            gate: None,
        })
    }

    /// Adds a second product, a bias and a gate, for operands that are not empty. Only Hopper's kernel takes them,
    /// and the CPU the first two.
    pub fn plus(
        self,
        ctx: &Context,
        second: Option<&[Tensor; 2]>,
        bias: Option<&Tensor>,
        gate: Option<(&'static Source, Tensor)>,
    ) -> Result<Pass> {
        let second = second.map(|[left, right]| {
            let right = if self.form == Form::RowsTransposed { &flip(right)? } else { right };
            Ok([with_dense_rows(ctx, left)?, with_dense_rows(ctx, right)?])
        });
        Ok(Pass {
            second: second.transpose()?,
            bias: bias.map(|bias| contiguous(ctx, bias)).transpose()?,
            gate,
            ..self
        })
    }

    pub fn run(self, ctx: &Context) -> Result<Tensor> {
        match ctx.backend() {
            Backend::Cpu => cpu::run(ctx, &self)?,
            Backend::Cuda(stream) => cuda::run(ctx, stream, &self)?,
            Backend::Ascend(stream) => ascend::run(Queue::new(ctx, stream), &self)?,
        }
        Ok(self.out)
    }

    fn groups(&self) -> Option<Groups<'_>> {
        self.groups.as_ref().map(GroupsOf::as_ref)
    }

    fn count(&self) -> usize {
        self.groups().map_or(1, |groups| groups.tensor().numel())
    }
}

fn has_dense_columns(matrices: &Tensor) -> bool {
    matches!(matrices.strides(), [.., 1, across] if *across != 1)
}

/// On a GPU, rows are fetched in whole chunks of 16 bytes, so a copy is padded to those.
pub(crate) fn with_dense_rows(ctx: &Context, input: &Tensor) -> Result<Tensor> {
    let (chunk, last) = (ctx.widest_pack(input.dtype()), input.rank() - 1);
    let (mut padded, mut strides) = (dims(input.shape()), dims(input.strides()));
    (padded[last], strides[last]) = (padded[last].next_multiple_of(chunk), 1);
    let has_room = input.with_layout(Layout::strided(&padded, &strides, input.layout().offset())?).is_ok();
    if has_room && input.has_aligned_rows(chunk) && !input.may_overlap() {
        return Ok(input.clone());
    }
    let rows = ctx.empty(&padded, input.dtype())?.narrow(last, 0, input.shape()[last])?;
    copy(ctx, &rows, input).map(|()| rows)
}

/// For a group of `size` rows, when only `room` rows are left.
fn bad_group(op: &'static str, group: usize, size: i64, room: usize) -> Error {
    let (got, expected) =
        (format_args!("a size of {size} for group {group}"), format_args!("from 0 to the {room} rows left"));
    Error::argument(op, "groups", got, expected)
}
