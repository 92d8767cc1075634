//! Checked arguments, in the form that every device takes.

use std::ops::Range;

use backfuse_elementwise::{aligned_rows, fill};
use backfuse_tensor::{Backend, Context, Result, Tensor};

use crate::{Causal, Dropout, Masking, Options, Sequences, Window};

#[derive(Clone)]
pub(crate) struct Problem<'a> {
    /// q, k and v, each with a dense and aligned last axis, and without the tokens past the last sequence.
    pub inputs: [Tensor; 3],
    /// `[batch, heads, queries, keys]`, with any strides.
    pub mask: Option<Tensor>,
    pub packed: Option<&'a Sequences>,
    pub batch: usize,
    pub heads: usize,
    pub key_heads: usize,
    pub queries: usize,
    pub keys: usize,
    pub size: usize,
    pub value_size: usize,
    /// What causality and the window leave, and no more than there are tokens.
    pub window: Window,
    pub is_bottom_right: bool,
    pub scale: f32,
    pub softcap: Option<f32>,
    /// Only if it drops any.
    pub dropout: Option<Dropout>,
    /// What a GPU's kernels still have to add to its seed.
    pub seed_offset: Option<&'a Tensor>,
    pub deterministic: bool,
}

pub(crate) struct BackwardPass<'a> {
    pub upstream: Tensor,
    pub out: Tensor,
    pub statistics: &'a Tensor,
    pub grads: [Option<Tensor>; 3],
}

/// A row of the batch, or one of the packed sequences. Counting from their starts, query `i` sees key `j` if
/// `i + low <= j <= i + high`.
#[derive(Clone)]
pub(crate) struct Sequence {
    pub batch: usize,
    pub queries: Range<usize>,
    pub keys: Range<usize>,
    pub low: isize,
    pub high: isize,
}

impl<'a> Problem<'a> {
    pub fn new(
        ctx: &Context,
        [q, k, v]: [&Tensor; 3],
        masking: Masking<'a>,
        options: Options,
    ) -> Result<Self> {
        let ([batch, heads, queries, size], keys) = ([0, 1, 2, 3].map(|axis| q.shape()[axis]), k.shape()[2]);
        let mask = masking.mask.map(|mask| mask.broadcast_to(&[batch, heads, queries, keys])).transpose()?;
        let [queries, keys] = masking.sequences.map_or([queries, keys], |sequences| sequences.ends);
        let (tokens, window) = (queries.max(keys), options.window);
        let [before, after] = window.map_or([tokens; 2], |it| [it.before.min(tokens), it.after.min(tokens)]);
        let (mut dropout, mut seed_offset) =
            (options.dropout.filter(|it| it.probability > 0.0), masking.seed_offset);
        if let Some(dropout) = &mut dropout
            && let Some(offset) = seed_offset.take_if(|_| !matches!(ctx.backend(), Backend::Cuda(_)))
        {
            dropout.seed = dropout.seed.wrapping_add_signed(ctx.scope(|| offset.to_vec())?[0]);
        }
        Ok(Problem {
            inputs: [readable(ctx, q, queries)?, readable(ctx, k, keys)?, readable(ctx, v, keys)?],
            mask,
            packed: masking.sequences,
            batch,
            heads,
            key_heads: k.shape()[1],
            queries,
            keys,
            size,
            value_size: v.shape()[3],
            window: Window { before, after: if options.causal == Causal::No { after } else { 0 } },
            is_bottom_right: options.causal == Causal::BottomRight,
            scale: options.scale_for(size),
            softcap: options.softcap,
            dropout,
            seed_offset,
            deterministic: options.deterministic,
        })
    }

    pub fn is_empty(&self) -> bool {
        self.inputs.iter().any(|input| input.numel() == 0)
    }

    /// Query heads for each key head.
    pub fn group(&self) -> usize {
        self.heads / self.key_heads
    }

    /// What dropout multiplies the probabilities that it keeps by.
    pub fn boost(&self) -> f32 {
        self.dropout.map_or(1.0, |dropout| dropout.boost())
    }

    pub fn has_bias(&self) -> bool {
        self.mask.as_ref().is_some_and(|mask| mask.dtype().is_float())
    }

    pub fn sequences(&self) -> Vec<Sequence> {
        match self.packed {
            Some(packed) => packed.ranges.iter().map(|ranges| self.sequence(0, ranges.clone())).collect(),
            None => {
                (0..self.batch).map(|batch| self.sequence(batch, [0..self.queries, 0..self.keys])).collect()
            }
        }
    }

    /// A GPU finds its sequence by itself, so `Place` in `cuda/places.cuh` has the same band.
    pub fn sequence(&self, batch: usize, [queries, keys]: [Range<usize>; 2]) -> Sequence {
        let place = if self.is_bottom_right { keys.len() as isize - queries.len() as isize } else { 0 };
        let (low, high) = (place - self.window.before as isize, place + self.window.after as isize);
        Sequence { batch, queries, keys, low, high }
    }

    /// A new result of the shape of `model`, laid out token by token, and its first `tokens`, which are for a
    /// device to write. The rest is zeros.
    pub fn result(&self, ctx: &Context, model: &Tensor, size: usize, tokens: usize) -> Result<[Tensor; 2]> {
        let [batch, heads, all] = [0, 1, 2].map(|axis| model.shape()[axis]);
        let result = ctx.empty(&[batch, all, heads, size], model.dtype())?.transpose(1, 2)?;
        let written = if self.is_empty() { 0 } else { tokens };
        if written < all {
            fill(ctx, &result.narrow(2, written, all - written)?, 0.0)?;
        }
        Ok([result.clone(), result.narrow(2, 0, written)?])
    }
}

/// The first `tokens` of `heads`, with a dense and aligned last axis.
pub(crate) fn readable(ctx: &Context, heads: &Tensor, tokens: usize) -> Result<Tensor> {
    aligned_rows(ctx, &heads.narrow(2, 0, tokens)?, ctx.pack_len(heads))
}

impl Sequence {
    /// The keys that any of `queries` sees. Both count from the sequence's start.
    pub fn keys_for(&self, queries: &Range<usize>) -> Range<usize> {
        reached(queries, [self.low, self.high], self.keys.len())
    }

    /// The queries that see any of `keys`.
    pub fn queries_for(&self, keys: &Range<usize>) -> Range<usize> {
        reached(keys, [-self.high, -self.low], self.queries.len())
    }
}

fn reached(from: &Range<usize>, [low, high]: [isize; 2], count: usize) -> Range<usize> {
    let [start, end] = [from.start.saturating_add_signed(low), from.end.saturating_add_signed(high)];
    if from.is_empty() { 0..0 } else { start.min(count)..end.min(count) }
}
