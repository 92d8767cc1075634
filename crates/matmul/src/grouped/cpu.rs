use std::ops::Range;

use backfuse_cpu::MatrixMut;
use backfuse_elementwise::fill;
use backfuse_tensor::{Context, Result, Tensor};

use super::{Form, OP, Pass, bad_group};
use crate::{
    Destination, Epilogue,
    cpu::{Problem, Strip, Work, solve},
};

pub(super) fn run(ctx: &Context, pass: &Pass) -> Result<()> {
    let (Pass { form, left, right, out, .. }, groups) = (pass, groups(pass)?);
    if left.numel() == 0 || right.numel() == 0 || out.numel() == 0 {
        return fill(ctx, out, 0.0);
    }
    let ([rows, width], cols) = ([0, 1].map(|axis| left.shape()[axis]), out.shape()[out.rank() - 1]);
    let (left_data, right_data, mut out_data) = (left.read()?, right.read()?, out.write()?);
    let strip = |tensor: &Tensor, data, first: usize, runs_along_depth| Strip {
        // An empty group may start past the last row.
        data: backfuse_cpu::Floats::skip(data, first.min(tensor.shape()[0] - 1) * tensor.strides()[0]),
        pitch: tensor.strides()[tensor.rank() - 2],
        runs_along_depth,
    };
    let (is_depth, longest) = (*form == Form::Depth, groups.iter().map(Range::len).fold(1, usize::max));
    let mut rest = Some(MatrixMut::new(out_data.floats(), out.numel() / cols, cols, cols));
    let problems =
        groups.iter().enumerate().take(pass.groups.numel() + usize::from(!is_depth)).map(|(index, group)| {
            let (own, later) =
                rest.take().expect("put back below").split_rows(if is_depth { width } else { group.len() });
            rest = Some(later);
            let left = strip(left, left_data.floats(), group.start, !is_depth);
            let right = strip(
                right,
                right_data.floats(),
                if is_depth { group.start } else { index },
                *form == Form::RowsTransposed,
            );
            let depth = if is_depth {
                group.len()
            } else if index < pass.groups.numel() {
                width
            } else {
                0
            };
            Problem { left, right, depth, out: own }
        });
    let (inputs, count) = ([left, right], pass.groups.numel());
    let work = match form {
        Form::Depth => {
            Work { inputs, largest: [width, longest, cols], count: rows / longest, mean_depth: rows / count }
        }
        _ => Work { inputs, largest: [longest, width, cols], count: rows / longest, mean_depth: width },
    };
    solve(ctx, work, problems, Destination { out, epilogue: Epilogue::None, workspace: usize::MAX })
}

/// Each group's rows, and then the rows that are left over.
fn groups(pass: &Pass) -> Result<Vec<Range<usize>>> {
    let (given, rows, mut start, mut groups) = (pass.groups.read()?, pass.left.shape()[0], 0, Vec::new());
    for group in 0..pass.groups.numel() {
        let size = given.index(group).saturating_sub(if pass.are_offsets { start as i64 } else { 0 });
        if !(0..=(rows - start) as i64).contains(&size) {
            return Err(bad_group(OP, group, size, rows - start));
        }
        groups.push(start..start + size as usize);
        start += size as usize;
    }
    groups.push(start..rows);
    Ok(groups)
}
