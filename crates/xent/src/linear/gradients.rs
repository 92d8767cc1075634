//! From each chunk's gradient of the logits to those of the hidden states, the weight and the bias.

use backfuse_elementwise::{accumulate, cast, copy, discard_if_faulted, full, mul_as, mul_assign, sum_to};
use backfuse_embed_grad_add::embed_grad_add;
use backfuse_matmul::Epilogue;
use backfuse_tensor::{Backend, Context, DType, Result, Tensor};

use super::chunks::{Chunk, Layer};
use crate::{criterion::Criterion, rows::Tokens};

/// The sums so far, of those gradients that are wanted.
pub(super) struct Gradients {
    hidden: Option<Tensor>,
    weight: Option<Tensor>,
    bias: Option<Tensor>,
    /// Whether `weight` is the caller's main gradient.
    is_main: bool,
    /// Whether `weight` holds something to add to.
    is_started: bool,
}

impl Gradients {
    pub fn new(
        ctx: &Context,
        layer: &Layer<'_>,
        needs: [bool; 3],
        main_grad: Option<&Tensor>,
    ) -> Result<Gradients> {
        let (plan, shape, dtype) = (layer.plan, layer.weight.shape(), layer.weight.dtype());
        let straight = main_grad.filter(|main| main.dtype() == DType::F32 && main.has_aligned_rows(1));
        let weight = || match straight {
            Some(main) => Ok(main.clone()),
            None if plan.chunks() == 0 => full(ctx, shape, dtype, 0.0),
            // One product sums in f32 by itself.
            None if plan.chunks() == 1 && main_grad.is_none() => ctx.empty(shape, dtype),
            None => ctx.empty(shape, DType::F32),
        };
        let hidden = || {
            if plan.reorders() {
                full(ctx, layer.hidden.shape(), dtype, 0.0)
            } else {
                ctx.empty_like(&layer.hidden)
            }
        };
        Ok(Gradients {
            hidden: needs[0].then(hidden).transpose()?,
            weight: needs[1].then(weight).transpose()?,
            bias: needs[2].then(|| full(ctx, &shape[..1], DType::F32, 0.0)).transpose()?,
            is_main: straight.is_some(),
            is_started: straight.is_some(),
        })
    }

    /// `chunk.logits` holds their gradient.
    pub fn add(&mut self, ctx: &Context, layer: &Layer<'_>, chunk: &Chunk) -> Result<()> {
        let product =
            |a: &Tensor, b: &Tensor, out: &Tensor, epilogue| layer.plan.product(ctx, a, b, out, epilogue);
        match (&self.hidden, &chunk.tokens) {
            (Some(all), Tokens::From(first)) => {
                product(
                    &chunk.logits,
                    &layer.weight,
                    &all.narrow(0, *first, chunk.hidden.shape()[0])?,
                    Epilogue::None,
                )?;
            }
            (Some(all), Tokens::Listed(listed)) => {
                let rows = ctx.empty_like(&chunk.hidden)?;
                product(&chunk.logits, &layer.weight, &rows, Epilogue::None)?;
                embed_grad_add(ctx, all, listed, &rows, Default::default())?;
            }
            (None, _) => {}
        }
        if let Some(bias) = &self.bias {
            // With the padding, since leaving it out would take a copy.
            let sums = sum_to(ctx, &chunk.padded, &chunk.padded.shape()[1..], DType::F32)?;
            accumulate(ctx, bias, &sums.narrow(0, 0, bias.numel())?)?;
        }
        let Some(weight) = &self.weight else { return Ok(()) };
        let mut hidden = chunk.hidden.clone();
        if self.is_main {
            // After a bad index the main gradient must not change, so both factors become zeros.
            hidden = cast(ctx, &hidden, hidden.dtype())?;
            discard_if_faulted(ctx, &hidden).and_then(|()| discard_if_faulted(ctx, &chunk.logits))?;
        }
        let epilogue =
            if std::mem::replace(&mut self.is_started, true) { Epilogue::Accumulate } else { Epilogue::None };
        product(&chunk.logits.transpose(0, 1)?, &hidden, weight, epilogue)
    }

    /// Multiplies by `factor`, sums the hidden states' gradient over the ranks, and rounds.
    pub fn finish(
        self,
        ctx: &Context,
        layer: &Layer<'_>,
        criterion: &Criterion,
        factor: Option<&Tensor>,
        main_grad: Option<&Tensor>,
    ) -> Result<[Option<Tensor>; 3]> {
        let round = |sums: Tensor, dtype| match factor {
            Some(factor) if sums.dtype() == dtype => mul_assign(ctx, &sums, factor).map(|()| sums),
            Some(factor) => mul_as(ctx, &sums, factor, dtype),
            None if sums.dtype() == dtype => Ok(sums),
            None => cast(ctx, &sums, dtype),
        };
        let dtype = layer.weight.dtype();
        if let Backend::Cuda(stream) = ctx.backend()
            && self.weight.is_some()
            && dtype != DType::F32
        {
            // More tokens take several chunks, which are summed in f32.
            backfuse_elementwise::prepare_rounding(stream, dtype)?;
        }
        let finish_hidden = |sums: Tensor| {
            let (tokens, width) = (sums.shape()[0], sums.shape()[1]);
            if let Some(group) = &criterion.classes.group {
                for start in (0..tokens).step_by(layer.plan.height) {
                    let rows = sums.narrow(0, start, layer.plan.height.min(tokens - start))?;
                    copy(ctx, &rows, &group.all_reduce(ctx, &rows)?)?;
                }
            }
            round(sums, dtype)?.view(&[&criterion.token_shape[..], &[width]].concat())
        };
        let (hidden, bias) = (
            self.hidden.map(finish_hidden).transpose()?,
            self.bias.map(|sums| round(sums, dtype)).transpose()?,
        );
        let weight = match (self.weight.filter(|_| !self.is_main), main_grad) {
            (Some(sums), Some(main)) => {
                accumulate(ctx, main, &round(sums.clone(), sums.dtype())?).map(|()| None)?
            }
            (sums, _) => sums.map(|sums| round(sums, dtype)).transpose()?,
        };
        Ok([hidden, weight, bias])
    }
}
