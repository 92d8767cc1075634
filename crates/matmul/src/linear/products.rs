//! The products that a layer is made of, each by the best means that the device has.

use backfuse_cuda::Source;
use backfuse_elementwise::{accumulate, add, copy, fill, scale};
use backfuse_tensor::{Backend, Context, DType, Result, Tensor};

use super::{cuda, ranges};
use crate::{
    Destination, Epilogue, flip,
    grouped::{self, Groups, Pass},
    product, product_into,
};

/// With groups, a right operand or a result that has a weight's shape has a matrix for each group.
pub(super) struct Products<'a> {
    pub ctx: &'a Context,
    pub groups: Option<Groups<'a>>,
}

/// `out [rows, rank] = scale · wide · factor [width, rank]`.
pub(super) struct Projection {
    pub factor: Tensor,
    pub scale: f32,
    pub out: Tensor,
}

/// `sums [width, rank] += wideᵀ · thin [rows, rank]`. The sums are f32, and they or their transpose are contiguous.
pub(super) struct Reduction {
    pub thin: Tensor,
    pub sums: Tensor,
}

pub(super) fn can_add_into(sums: &Tensor, operand: &Tensor) -> bool {
    sums.dtype() == DType::F32 && sums.is_contiguous() && !sums.shares_storage(operand)
}

impl Products<'_> {
    /// `left · right`, plus a second such product and a bias; and if the kernel has applied the `gate`, its result.
    pub fn sum(
        &self,
        [left, right]: [&Tensor; 2],
        second: Option<&[Tensor; 2]>,
        bias: Option<&Tensor>,
        gate: Option<&'static Source>,
    ) -> Result<(Tensor, Option<Tensor>)> {
        let (ctx, shape) = (self.ctx, [left.shape()[0], right.shape()[right.rank() - 1]]);
        let (can_fuse, gate) = match ctx.backend() {
            Backend::Cpu => (true, None),
            Backend::Cuda(stream) => {
                let depth = second.map_or(0, |[left, _]| left.shape()[1]);
                let can_gate = bias.is_none() && shape[1].is_multiple_of(grouped::cuda::GATED_MULTIPLE);
                let (gate, ungrouped) = (gate.filter(|_| can_gate), self.groups.is_none().then_some(shape));
                let can_fuse = grouped::cuda::suits_fusing(stream, left.dtype(), depth, ungrouped);
                if !can_fuse && second.is_some() && ungrouped.is_some() {
                    grouped::cuda::prepare_fusing(stream, right, depth, gate)?;
                }
                (can_fuse, gate)
            }
            Backend::Ascend(_) => (false, None),
        };
        // A gate alone does not make up for leaving the vendor's product.
        let gains = second.is_some() || gate.is_some() && self.groups.is_some();
        let is_empty = left.numel() == 0 || right.numel() == 0;
        if can_fuse && gains && !is_empty {
            let gate = gate
                .map(|gate| Ok((gate, ctx.empty(&[shape[0], shape[1] / 2], left.dtype())?)))
                .transpose()?;
            let pass = Pass::new(ctx, left, right, self.groups)?.plus(ctx, second, bias, gate.clone())?;
            return Ok((pass.run(ctx)?, gate.map(|(_, gated)| gated)));
        }
        // Even if empty, since the product checks the groups.
        if self.groups.is_some() {
            let out = self.plain(left, right)?;
            let second = second.map(|[left, right]| add(ctx, &out, &self.plain(left, right)?));
            return Ok((second.transpose()?.unwrap_or(out), None));
        }
        let out = ctx.empty(&shape, left.dtype())?;
        match bias {
            None if is_empty => fill(ctx, &out, 0.0)?,
            Some(bias) if is_empty => copy(ctx, &out, bias)?,
            _ => self.sum_in_turn([left, right], second, bias, &out)?,
        }
        Ok((out, None))
    }

    fn sum_in_turn(
        &self,
        first: [&Tensor; 2],
        second: Option<&[Tensor; 2]>,
        bias: Option<&Tensor>,
        out: &Tensor,
    ) -> Result<()> {
        let mut epilogue = bias.map_or(Epilogue::None, Epilogue::Bias);
        // The small one first, since the large one has the time to read what it adds to.
        for [left, right] in second.map(<[_; 2]>::each_ref).into_iter().chain([first]) {
            self.write(left, right, out, std::mem::replace(&mut epilogue, Epilogue::Accumulate))?;
        }
        Ok(())
    }

    /// The products of `wide [rows, width]` with matrices of a few columns, whose cost is that of reading it. Each of
    /// its `parts` of columns has those rows of the factor and of the sums, and columns of its own in the other two
    /// matrices.
    pub fn thin(
        &self,
        wide: &Tensor,
        parts: &[usize],
        projection: Option<Projection>,
        reduction: Option<Reduction>,
    ) -> Result<()> {
        if let Backend::Cuda(stream) = self.ctx.backend()
            && let Some(plan) = cuda::Thin::new(wide, parts, projection.as_ref(), reduction.as_ref())
        {
            return plan.run(self, stream, wide, projection.as_ref(), reduction.as_ref());
        }
        if parts.len() == 1 {
            return self.thin_in_turn(wide, projection, reduction);
        }
        // The kernel may yet take each part by itself.
        ranges(parts).enumerate().try_for_each(|(part, (start, len))| {
            let rows = |all: &Tensor| all.narrow(all.rank() - 2, start, len);
            let columns = |all: &Tensor| {
                all.narrow(1, all.shape()[1] / parts.len() * part, all.shape()[1] / parts.len())
            };
            let projection = projection
                .as_ref()
                .map(|it| Ok(Projection { factor: rows(&it.factor)?, out: columns(&it.out)?, ..*it }));
            let reduction = reduction
                .as_ref()
                .map(|it| Ok(Reduction { thin: columns(&it.thin)?, sums: rows(&it.sums)? }));
            self.thin(&wide.narrow(1, start, len)?, &[len], projection.transpose()?, reduction.transpose()?)
        })
    }

    fn thin_in_turn(
        &self,
        wide: &Tensor,
        projection: Option<Projection>,
        reduction: Option<Reduction>,
    ) -> Result<()> {
        if let Some(Projection { factor, scale: by, out }) = projection {
            copy(self.ctx, &out, &scale(self.ctx, &self.plain(wide, &factor)?, by)?)?;
        }
        match reduction {
            Some(Reduction { thin, sums }) if sums.is_contiguous() => self.add_outer(wide, &thin, &sums),
            Some(Reduction { thin, sums }) => self.add_outer(&thin, wide, &flip(&sums)?),
            None => Ok(()),
        }
    }

    /// `leftᵀ · right`, for two matrices with the same rows.
    pub fn outer(&self, left: &Tensor, right: &Tensor) -> Result<Tensor> {
        if self.groups.is_some() { self.plain(left, right) } else { self.plain(&flip(left)?, right) }
    }

    /// Adds [`Products::outer`] to contiguous f32 `sums`, unless the device has an unreported bad index.
    pub fn add_outer(&self, left: &Tensor, right: &Tensor, sums: &Tensor) -> Result<()> {
        let (ctx, in_place) = (self.ctx, || self.write(&flip(left)?, right, sums, Epilogue::Accumulate));
        match ctx.backend() {
            _ if self.groups.is_some() => accumulate(ctx, sums, &self.outer(left, right)?),
            _ if left.numel() == 0 || right.numel() == 0 => Ok(()),
            Backend::Cpu => in_place(),
            Backend::Cuda(stream) => cuda::unless_faulted(ctx, stream, sums, in_place),
            Backend::Ascend(_) => {
                accumulate(ctx, sums, &product(ctx, &flip(left)?, right, DType::F32, Default::default())?)
            }
        }
    }

    fn plain(&self, left: &Tensor, right: &Tensor) -> Result<Tensor> {
        match self.groups {
            Some(_) => Pass::new(self.ctx, left, right, self.groups)?.run(self.ctx),
            None => product(self.ctx, left, right, left.dtype(), Default::default()),
        }
    }

    fn write(&self, left: &Tensor, right: &Tensor, out: &Tensor, epilogue: Epilogue<'_>) -> Result<()> {
        let to = Destination { out, epilogue, workspace: usize::MAX };
        product_into(self.ctx, left, right, to, Default::default())
    }
}
