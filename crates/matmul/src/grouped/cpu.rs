use std::ops::Range;

use backfuse_cpu::MatrixMut;
use backfuse_elementwise::fill;
use backfuse_tensor::{Context, Reader, Result, Tensor};

use super::{Form, OP, Pass, bad_group};
use crate::{
    Destination, Epilogue,
    cpu::{Problem, Strip, Term, Work, solve},
};

pub(super) fn run(ctx: &Context, pass: &Pass) -> Result<()> {
    let (Pass { form, left, right, out, .. }, groups) = (pass, groups(pass)?);
    if left.numel() == 0 || right.numel() == 0 || out.numel() == 0 {
        return fill(ctx, out, 0.0);
    }
    let ([rows, width], cols) = ([0, 1].map(|axis| left.shape()[axis]), out.shape()[out.rank() - 1]);
    let second = pass.second.as_ref().map(|[left, right]| Ok([left.read()?, right.read()?])).transpose()?;
    let (first, mut out_data, count) = ([left.read()?, right.read()?], out.write()?, pass.count());
    let (is_depth, longest) = (*form == Form::Depth, groups.iter().map(Range::len).fold(1, usize::max));
    let mut rest = Some(MatrixMut::new(out_data.floats(), out.numel() / cols, cols, cols));
    let problems = groups.iter().enumerate().take(count + usize::from(!is_depth)).map(|(index, group)| {
        let (own, later) =
            rest.take().expect("put back below").split_rows(if is_depth { width } else { group.len() });
        rest = Some(later);
        let starts = [group.start, if is_depth { group.start } else { index.min(count - 1) }];
        let term = |tensors: [&Tensor; 2], readers| {
            let [left, right] = [0, 1].map(|side| Strip {
                // An empty group may start past the last row.
                data: Reader::floats(&<[_; 2]>::as_slice(readers)[side])
                    .skip(starts[side].min(tensors[side].shape()[0] - 1) * tensors[side].strides()[0]),
                pitch: tensors[side].strides()[tensors[side].rank() - 2],
                runs_along_depth: [!is_depth, *form == Form::RowsTransposed][side],
            });
            let depth =
                if is_depth { group.len() } else { usize::from(index < count) * tensors[0].shape()[1] };
            Term { left, right, depth }
        };
        let second = pass
            .second
            .as_ref()
            .zip(second.as_ref())
            .map(|(tensors, readers)| term(tensors.each_ref(), readers));
        Problem { terms: [Some(term([left, right], &first)), second], out: own }
    });
    let inputs = [left, right];
    let work = match form {
        Form::Depth => {
            Work { inputs, largest: [width, longest, cols], count: rows / longest, mean_depth: rows / count }
        }
        _ => Work { inputs, largest: [longest, width, cols], count: rows / longest, mean_depth: width },
    };
    let epilogue = pass.bias.as_ref().map_or(Epilogue::None, Epilogue::Bias);
    solve(ctx, work, problems, Destination { out, epilogue, workspace: usize::MAX })
}

/// Each group's rows, and then the rows that are left over.
fn groups(pass: &Pass) -> Result<Vec<Range<usize>>> {
    let (rows, mut start, mut groups) = (pass.left.shape()[0], 0, Vec::new());
    let Some(given) = pass.groups() else { return Ok(vec![0..rows, rows..rows]) };
    let (are_offsets, given) = (given.are_offsets(), given.tensor().read()?);
    for group in 0..pass.count() {
        let size = given.index(group).saturating_sub(if are_offsets { start as i64 } else { 0 });
        if !(0..=(rows - start) as i64).contains(&size) {
            return Err(bad_group(OP, group, size, rows - start));
        }
        groups.push(start..start + size as usize);
        start += size as usize;
    }
    groups.push(start..rows);
    Ok(groups)
}
