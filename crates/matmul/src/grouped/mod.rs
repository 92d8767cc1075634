//! The products of a mixture-of-experts layer: each group of consecutive rows meets a matrix of its own.
//! The groups' sizes stay on the device.

mod ascend;
mod cpu;
pub(crate) mod cuda;

use backfuse_aclnn::Queue;
use backfuse_elementwise::{contiguous, copy};
use backfuse_tensor::{Backend, Context, DType, Error, Layout, Result, SavedTensor, Tensor, dims};

use crate::flip;

const OP: &str = "grouped_matmul";

const MOST_GROUPS: usize = 1 << 16;

/// Which rows each group has, as `[groups]` of i32 or i64. A group may be empty, and rows after the last give
/// zeros. An accelerator reports a negative size, or rows that are not there, as it does a bad index.
#[derive(Clone, Copy, Debug)]
pub enum Groups<'a> {
    /// Just past each group's last row, with no leading 0.
    Offsets(&'a Tensor),
    /// The number of each group's rows.
    Counts(&'a Tensor),
}

/// What [`backward`] needs. Each input is kept only for the other's gradient.
pub struct Saved {
    inputs: [Option<SavedTensor>; 2],
    groups: SavedTensor,
    are_offsets: bool,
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
    let (Groups::Offsets(sizes) | Groups::Counts(sizes)) = groups;
    let check = ctx.begin(OP, x);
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
    check.indices("groups", sizes)?;
    check.shape("groups", sizes, &[count])?;
    let are_offsets = matches!(groups, Groups::Offsets(_));
    let saved = Saved {
        inputs: [needs[1].then(|| x.save()), needs[0].then(|| weight.save())],
        groups: sizes.save(),
        are_offsets,
        out_shape: [rows, cols],
        dtype: x.dtype(),
        weight_transposed: has_dense_columns(weight),
    };
    Ok((product(ctx, x, weight, (sizes, are_offsets))?, saved))
}

impl Saved {
    /// Fails if [`backward`] would refuse.
    pub fn check(&self) -> Result<()> {
        self.inputs.iter().flatten().chain([&self.groups]).try_for_each(|saved| saved.check(OP))
    }
}

/// The gradients of `x` and `weight` that [`forward`] was told are wanted. An empty group's is zero.
pub fn backward(ctx: &Context, saved: &Saved, upstream: &Tensor) -> Result<[Option<Tensor>; 2]> {
    let check = ctx.begin("grouped_matmul_backward", upstream);
    check.shape("upstream", upstream, &saved.out_shape)?;
    check.dtype("upstream", upstream, saved.dtype)?;
    let (groups, upstream) =
        ((&saved.groups.get(ctx, OP)?, saved.are_offsets), &with_dense_rows(ctx, upstream)?);
    let grad_x = |weight: &SavedTensor| product(ctx, upstream, &flip(&weight.get(ctx, OP)?)?, groups);
    let grad_weight = |x: &SavedTensor| match saved.weight_transposed {
        // Laid out as the weight is.
        true => flip(&product(ctx, upstream, &x.get(ctx, OP)?, groups)?),
        false => product(ctx, &x.get(ctx, OP)?, upstream, groups),
    };
    Ok([
        saved.inputs[1].as_ref().map(grad_x).transpose()?,
        saved.inputs[0].as_ref().map(grad_weight).transpose()?,
    ])
}

/// What the groups divide. Device code knows a form by its discriminant.
#[derive(Clone, Copy, PartialEq)]
enum Form {
    /// `out[rows of g] = left[rows of g] · right[g]`.
    Rows,
    /// The same with `right[g]ᵀ`.
    RowsTransposed,
    /// `out[g] = left[rows of g]ᵀ · right[rows of g]`.
    Depth,
}

/// One product. Its tensors have dense rows, and `out` has no gaps.
struct Pass {
    form: Form,
    left: Tensor,
    right: Tensor,
    out: Tensor,
    groups: Tensor,
    are_offsets: bool,
}

/// A `right` with three axes has a matrix for each group. One with two has the same rows as `left`.
fn product(
    ctx: &Context,
    left: &Tensor,
    right: &Tensor,
    (groups, are_offsets): (&Tensor, bool),
) -> Result<Tensor> {
    let (cols, [rows, depth]) = (right.shape()[right.rank() - 1], [0, 1].map(|axis| left.shape()[axis]));
    let (form, right, shape): (_, _, &[usize]) = match right.rank() {
        2 => (Form::Depth, right, &[groups.numel(), depth, cols]),
        _ if has_dense_columns(right) => (Form::RowsTransposed, &flip(right)?, &[rows, cols]),
        _ => (Form::Rows, right, &[rows, cols]),
    };
    let (out, groups) = (ctx.empty(shape, left.dtype())?, contiguous(ctx, groups)?);
    let pass = Pass {
        form,
        left: with_dense_rows(ctx, left)?,
        right: with_dense_rows(ctx, right)?,
        out,
        groups,
        are_offsets,
    };
    match ctx.backend() {
        Backend::Cpu => cpu::run(ctx, &pass)?,
        Backend::Cuda(stream) => cuda::run(ctx, stream, &pass)?,
        Backend::Ascend(stream) => ascend::run(Queue::new(ctx, stream), &pass)?,
    }
    Ok(pass.out)
}

fn has_dense_columns(matrices: &Tensor) -> bool {
    matrices.strides()[1] == 1 && matrices.strides()[2] != 1
}

/// On a GPU, rows are fetched in whole chunks of 16 bytes, so a copy is padded to those.
fn with_dense_rows(ctx: &Context, input: &Tensor) -> Result<Tensor> {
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
