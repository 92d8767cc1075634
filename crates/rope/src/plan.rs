//! Checking the shapes of a call, and bringing its tensors into the one form that kernels know.

use backfuse_elementwise::{aligned_rows, reshape};
use backfuse_norm::parts::Formula;
use backfuse_tensor::{Backend, Check, Context, DType, Dims, Result, Tensor, dims};

use crate::{Options, Pairing, Tables};

/// A GPU holds a head in one warp's registers.
pub const LARGEST_HEAD: usize = 1024;

/// What forward and backward share.
pub struct Plan {
    pub op: &'static str,
    pub dtype: DType,
    pub size: usize,
    pub rotary: usize,
    pub pairing: Pairing,
    pub norm: Option<Formula>,
    /// Heads, and both members' runs of pairs, start at multiples of this many elements.
    pub pack: usize,
    /// Of q and k, as the caller has them.
    pub shapes: [Dims; 2],
    /// Whether the middle axes of q and of k lie in memory the other way round.
    swapped: [bool; 2],
    /// The tables' shape with a batch axis and a head axis.
    table_shape: [usize; 4],
}

/// The work on q or on k. Tensors are `[batch, outer, inner, _]`, with heads and tokens in the order of memory.
pub struct Turn {
    /// 0 for q and 1 for k.
    pub which: usize,
    /// What is normalised if there is a norm, and otherwise what is rotated.
    pub input: Tensor,
    /// In a norm's backward.
    pub upstream: Option<Tensor>,
    pub weight: Option<Tensor>,
    /// The cosines and the sines, one for each pair.
    pub angles: [Tensor; 2],
    /// Contiguous, except on a GPU, where its heads need only be aligned.
    pub out: Option<Tensor>,
    /// Whether `out` is `input`.
    pub in_place: bool,
    /// Whether the weight's gradient is wanted.
    pub sums_weight: bool,
}

/// What a [`Turn`] is made from, with the caller's axes and strides.
pub struct Request<'a> {
    pub input: &'a Tensor,
    pub upstream: Option<&'a Tensor>,
    pub weight: Option<&'a Tensor>,
    /// Where the result should go, if the device's kernel can write there.
    pub into: Option<&'a Tensor>,
    pub has_out: bool,
    pub sums_weight: bool,
    /// Whether the result may take the input's memory.
    pub may_overwrite: bool,
}

impl Plan {
    pub fn new(
        ctx: &Context,
        check: &Check,
        [q, k]: [&Tensor; 2],
        Tables { cos, sin }: &Tables,
        Options { pairing, rotary, tokens_first, .. }: Options,
    ) -> Result<Plan> {
        check.float("q", q)?;
        let (batch, tokens, size) = match (q.shape(), tokens_first) {
            (&[batch, _, tokens, size], false) | (&[batch, tokens, _, size], true) => (batch, tokens, size),
            (&[tokens, _, size], true) => (1, tokens, size),
            (shape, _) => {
                let axes = if tokens_first {
                    "[batch, tokens, heads, size]"
                } else {
                    "[batch, heads, tokens, size]"
                };
                return Err(backfuse_tensor::Error::shape(check.op(), "q", shape, axes));
            }
        };
        check.require(size <= LARGEST_HEAD, "q", q, format_args!("a head size of at most {LARGEST_HEAD}"))?;
        let (head_axis, mut k_shape) = (if tokens_first { q.rank() - 2 } else { 1 }, dims(q.shape()));
        k_shape[head_axis] = k.shape().get(head_axis).map_or(1, |&heads| heads);
        check.dtype("k", k, q.dtype())?;
        check.shape("k", k, &k_shape)?;
        for (name, heads) in [("q", q), ("k", k)] {
            check.require(
                heads.numel() / size.max(1) < 1 << 31,
                name,
                heads,
                "fewer than 2^31 heads in all",
            )?;
        }

        check.float("cos", cos)?;
        let (others, width) = check.last_axis("cos", cos)?;
        let with_heads =
            |batch| if tokens_first { [batch, tokens, 1, width] } else { [batch, 1, tokens, width] };
        let fits = |&batch: &usize| {
            others == [batch, tokens]
                || others == &with_heads(batch)[4 - q.rank()..3]
                || batch == 1 && others == [tokens]
        };
        let table_batch = [1, batch].into_iter().find(fits);
        let expected = format_args!("shape [{tokens}, rotary] or [{batch}, {tokens}, rotary]");
        check.require(table_batch.is_some(), "cos", cos, expected)?;
        check.like("sin", sin, cos)?;
        let turned = rotary.unwrap_or(width.min(size));
        let is_possible = turned.is_multiple_of(2) && turned <= size && (turned > 0 || size == 0);
        check.option(
            is_possible,
            "rotary",
            turned,
            format_args!("an even number from 2 to the head size, {size}"),
        )?;
        check.require(width >= turned / 2, "cos", cos, format_args!("at least {} columns", turned / 2))?;

        let is_swapped =
            |heads: &Tensor| heads.strides()[heads.rank() - 3] < heads.strides()[heads.rank() - 2];
        Ok(Plan {
            op: check.op(),
            dtype: q.dtype(),
            size,
            rotary: turned,
            pairing,
            norm: None,
            pack: ctx.pack_len(q).min(ctx.pack_len(&q.narrow(q.rank() - 1, 0, turned / 2)?)),
            shapes: [dims(q.shape()), k_shape],
            swapped: [is_swapped(q), is_swapped(k)],
            table_shape: with_heads(table_batch.unwrap_or(1)),
        })
    }

    /// The part of each table that is read.
    pub fn angles(&self, ctx: &Context, [cos, sin]: [&Tensor; 2]) -> Result<[Tensor; 2]> {
        let prepare = |table| {
            aligned_rows(
                ctx,
                &reshape(ctx, table, &self.table_shape)?.narrow(3, 0, self.rotary / 2)?,
                self.pack,
            )
        };
        Ok([prepare(cos)?, prepare(sin)?])
    }

    pub fn turn(
        &self,
        ctx: &Context,
        which: usize,
        angles: &[Tensor; 2],
        request: Request<'_>,
    ) -> Result<Turn> {
        let Request { input, upstream, weight, into, has_out, sums_weight, may_overwrite } = request;
        let shape = &self.shapes[which];
        let [outer, inner] = [shape[shape.len() - 3], shape[shape.len() - 2]];
        let batch = if shape.len() == 4 { shape[0] } else { 1 };
        let arrange = |tensor: &Tensor, width| {
            self.reorder(which, &tensor.broadcast_to(&[batch, outer, inner, width])?)
        };
        let heads = |tensor| arrange(&aligned_rows(ctx, tensor, self.pack)?, self.size);
        let input = heads(input)?;
        let is_apart = !angles.iter().any(|table| table.shares_storage(&input));
        let in_place = may_overwrite && self.norm.is_none() && is_apart && input.is_contiguous();
        let into =
            into.filter(|into| matches!(ctx.backend(), Backend::Cuda(_)) && into.has_aligned_rows(self.pack));
        let out = match into {
            _ if in_place => Some(input.clone()),
            Some(into) => Some(arrange(into, self.size)?),
            None => ctx.empty_like_if(has_out, &input)?,
        };
        Ok(Turn {
            which,
            upstream: upstream.map(heads).transpose()?,
            weight: weight.map(|weight| aligned_rows(ctx, weight, self.pack)).transpose()?,
            angles: [arrange(&angles[0], self.rotary / 2)?, arrange(&angles[1], self.rotary / 2)?],
            out,
            in_place,
            sums_weight,
            input,
        })
    }

    /// A turn's `out`, with the caller's axes.
    pub fn output(&self, Turn { which, out, .. }: &Turn) -> Result<Option<Tensor>> {
        out.as_ref().map(|out| self.reorder(*which, out)?.view(&self.shapes[*which])).transpose()
    }

    fn reorder(&self, which: usize, tensor: &Tensor) -> Result<Tensor> {
        if self.swapped[which] { tensor.transpose(1, 2) } else { Ok(tensor.clone()) }
    }
}

impl Turn {
    /// Of all tokens.
    pub fn heads(&self) -> usize {
        self.input.shape()[..3].iter().product()
    }

    /// Room for `groups` rows of partial sums of the weight's gradient, if that is wanted.
    pub fn partial(&self, ctx: &Context, groups: usize) -> Result<Option<Tensor>> {
        self.sums_weight.then(|| ctx.empty(&[groups, self.input.shape()[3]], DType::F32)).transpose()
    }
}
