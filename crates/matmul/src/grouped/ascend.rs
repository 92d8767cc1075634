use backfuse_aclnn::{Array, Indices, Queue, operators::GroupedMatmulV4};
use backfuse_tensor::{DType, Result};

use super::{Form, OP, Pass, bad_group};
use crate::ascend::LONGEST_AXIS;

/// Of one call of the vendor's product.
const MOST_GROUPS: usize = 1024;

/// Its `groupType`.
const DIVIDES_ROWS: i64 = 0;
const DIVIDES_DEPTH: i64 = 2;

pub(super) fn run(queue: Queue<'_>, pass: &Pass) -> Result<()> {
    let (left, out, rows) = (queue.array(&pass.left), queue.array(&pass.out), pass.left.shape()[0]);
    if pass.count() == 0 {
        return out.assign(0.0);
    }
    let (ends, sizes, is_refused) = check_groups(queue, pass)?;
    if left.numel() == 0 || pass.right.numel() == 0 {
        return out.assign(0.0);
    }
    let right = queue.array(&pass.right);
    let right = if pass.form == Form::RowsTransposed { right.transpose(1, 2) } else { right };
    Product { form: pass.form, left, right, ends: ends.clone() }.write(&out)?;

    // The vendor leaves out empty groups and the rows after the last.
    let is_unwritten = match pass.form {
        Form::Depth => (sizes.equals(0usize) | &is_refused).reshape(&[sizes.numel(), 1, 1]),
        _ => !queue.places(rows).values().column().is_below(ends.values().narrow(0, sizes.numel() - 1, 1)),
    };
    out.fill_where(&is_unwritten, 0.0)?;
    // A NaN in each row is enough to show in the loss.
    out.narrow(out.shape().len() - 1, 0, 1).fill_where(&is_refused, f32::NAN)
}

/// Each group's end and size, and whether any group is bad. All the ends are then 0.
fn check_groups<'a>(queue: Queue<'a>, pass: &Pass) -> Result<(Indices<'a>, Array<'a>, Array<'a>)> {
    let (rows, count) = (pass.left.shape()[0], pass.count());
    let groups = pass.groups().expect("other products are not grouped here");
    // Clamped, so that sums cannot overflow. What was out of range stays so.
    let given = queue.array(groups.tensor()).max(-1i64 << 40).min(1i64 << 40);
    let (ends, starts) = (
        if groups.are_offsets() { given } else { given.running_sum() },
        queue.full(&[count], 0usize, DType::I64),
    );
    starts.narrow(0, 1, count - 1).assign(ends.narrow(0, 0, count - 1))?;
    let sizes = &ends - &starts;
    let is_bad = sizes.is_below(0usize) | ends.is_above(rows);
    queue.report((OP, bad_group), &is_bad, |first| {
        [first.values().into(), sizes.rows(first).into(), (-starts.rows(first) + rows).into()]
    })?;
    let is_refused = is_bad.cast(DType::F32).sum(0).is_above(0.0);
    // SAFETY: unless they are refused, the ends rise from 0 to at most `rows`.
    Ok((unsafe { Indices::trusted(is_refused.choose(0usize, ends), rows + 1) }, sizes, is_refused))
}

#[derive(Clone)]
struct Product<'a> {
    form: Form,
    left: Array<'a>,
    /// `[groups, K, N]`, or `[rows, N]` if the groups divide the depth.
    right: Array<'a>,
    ends: Indices<'a>,
}

impl<'a> Product<'a> {
    /// Halves whatever is too long for the vendor.
    fn write(&self, out: &Array<'a>) -> Result<()> {
        let (queue, Product { left, right, ends, .. }) = (out.queue(), self);
        let (out_axis, right_axis) = (out.shape().len() - 1, right.shape().len() - 1);
        let (groups, width, cols) = (ends.values().numel(), left.shape()[1], out.shape()[out_axis]);
        // SAFETY: `check_groups` made the ends rise within the rows, which are never cut.
        let ends = unsafe { ends.vouched() };
        let halves = |len: usize| [(0, len / 2), (len / 2, len - len / 2)].into_iter();
        if cols > LONGEST_AXIS {
            return halves(cols).try_for_each(|(start, len)| {
                Product { right: right.narrow(right_axis, start, len), ..self.clone() }
                    .write(&out.narrow(out_axis, start, len))
            });
        }
        match self.form {
            Form::Depth if width > LONGEST_AXIS => halves(width).try_for_each(|(start, len)| {
                Product { left: left.narrow(1, start, len), ..self.clone() }.write(&out.narrow(1, start, len))
            }),
            _ if width > LONGEST_AXIS => {
                let half = |(start, len)| {
                    let (left, right) =
                        (left.narrow(1, start, len).wide(), right.narrow(1, start, len).wide());
                    queue.produce(out.shape(), DType::F32, |sums| {
                        Product { left, right, ..self.clone() }.write(sums)
                    })
                };
                out.assign(
                    halves(width).map(half).reduce(|first, second| first + second).expect("two halves"),
                )
            }
            _ if groups > MOST_GROUPS => self.write_in_batches(out),
            // The vendor knows a transposed operand by its exact strides.
            Form::Depth => out.write_with(|out| {
                GroupedMatmulV4::run(
                    queue,
                    &left.dense().transpose(0, 1),
                    &right.dense(),
                    ends,
                    DIVIDES_DEPTH,
                    out,
                )
            }),
            form => out.write_with(|out| {
                let flip = |weight: &Array<'a>| {
                    if form == Form::Rows { weight.clone() } else { weight.transpose(1, 2) }
                };
                GroupedMatmulV4::run(
                    queue,
                    &left.dense(),
                    &flip(&flip(right).dense()),
                    ends,
                    DIVIDES_ROWS,
                    out,
                )
            }),
        }
    }

    /// The host does not know where a batch's rows start. So each batch begins with the last group of the one
    /// before, which takes all earlier rows, and whose results are dropped.
    fn write_in_batches(&self, out: &Array<'a>) -> Result<()> {
        let (queue, groups) = (out.queue(), self.ends.values().numel());
        (0..groups - 1).step_by(MOST_GROUPS - 1).try_for_each(|first| {
            let (count, is_depth) = (MOST_GROUPS.min(groups - first), self.form == Form::Depth);
            let right = if is_depth { self.right.clone() } else { self.right.narrow(0, first, count) };
            let batch = Product { right, ends: self.ends.narrow(0, first, count), ..self.clone() };
            let own = if is_depth { out.narrow(0, first, count) } else { out.clone() };
            if first == 0 {
                return batch.write(&own);
            }
            let results = queue.produce(own.shape(), own.dtype(), |results| batch.write(results));
            if is_depth {
                return own.narrow(0, 1, count - 1).assign(results.narrow(0, 1, count - 1));
            }
            let is_earlier =
                queue.places(out.shape()[0]).values().column().is_below(batch.ends.narrow(0, 0, 1).values());
            out.assign(is_earlier.choose(out, results))
        })
    }
}
