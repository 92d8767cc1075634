//! One pass over rows of logits, which yields their tokens' results, their gradient, or both.
//!
//! A row is first condensed to a [`summary::Summary`]. If its classes are split, the ranks exchange their
//! summaries, and a second pass goes on from there.

mod ascend;
mod cpu;
pub mod cuda;
mod summary;

use backfuse_aclnn::Queue;
use backfuse_tensor::{Backend, Context, DType, Result, Tensor};

use crate::criterion::{Criterion, Results};

/// The bytes that a rank sends for each token.
pub const SUMMARY_BYTES: usize = size_of::<summary::Summary>();

/// What one pass on an NPU may hold for each logit of a row, at the least.
pub const NPU_BYTES_PER_LOGIT: usize = ascend::MOST_BYTES_PER_LOGIT;

/// Which token each row belongs to.
#[derive(Clone)]
pub enum Tokens {
    From(usize),
    /// Contiguous i64.
    Listed(Tensor),
}

#[derive(Clone, Copy)]
pub struct Pass<'a> {
    pub criterion: &'a Criterion,
    /// `[rows, classes]`, with dense rows.
    pub logits: &'a Tensor,
    pub tokens: &'a Tokens,
    /// Whether every row starts at a multiple of 16 bytes, where those of a dense matrix might not.
    pub padded: bool,
    pub results: Option<&'a Results>,
    /// May be `logits` itself.
    pub gradient: Option<&'a Tensor>,
    pub softmax: Option<&'a Tensor>,
    /// Of the loss and of the entropy: contiguous f32, with one number for each token or one for all.
    pub upstream: [Option<&'a Tensor>; 2],
    /// Every rank's summaries of these rows, from an earlier pass.
    pub gathered: Option<&'a Tensor>,
    /// The bytes of scratch that CPU threads, or an NPU's temporaries, may use.
    pub workspace: usize,
}

impl<'a> Pass<'a> {
    /// Over every token's row, yielding nothing yet.
    pub fn over(criterion: &'a Criterion, logits: &'a Tensor) -> Pass<'a> {
        static ALL: Tokens = Tokens::From(0);
        Pass {
            criterion,
            logits,
            tokens: &ALL,
            padded: false,
            results: None,
            gradient: None,
            softmax: None,
            upstream: [None; 2],
            gathered: None,
            workspace: usize::MAX,
        }
    }

    /// Returns the summaries, if it had to gather them.
    pub fn run(self, ctx: &Context) -> Result<Option<Tensor>> {
        let Some(group) = self.criterion.classes.group.as_ref().filter(|_| self.gathered.is_none()) else {
            return self.run_locally(ctx, None).map(|()| None);
        };
        let own = ctx.empty(&[self.logits.shape()[0], SUMMARY_BYTES / 4], DType::F32)?;
        Pass { results: None, gradient: None, softmax: None, ..self }.run_locally(ctx, Some(&own))?;
        let gathered = group.all_gather(ctx, &own)?;
        ctx.begin(self.criterion.op, &own).like(
            "gathered",
            &gathered,
            &own.broadcast_to(&[group.size(), own.shape()[0], own.shape()[1]])?,
        )?;
        let gathered = backfuse_elementwise::cast(ctx, &gathered, DType::F32)?;
        Pass { gathered: Some(&gathered), ..self }.run_locally(ctx, None)?;
        Ok(Some(gathered))
    }

    /// As [`Pass::run_locally`] for tokens that are all ignored, whose logits need not hold anything.
    pub fn run_ignored(&self, ctx: &Context) -> Result<()> {
        match ctx.backend() {
            // The other devices' kernels skip such rows by themselves.
            Backend::Ascend(stream) => ascend::write_ignored(Queue::new(ctx, stream), self),
            _ => self.run_locally(ctx, None),
        }
    }

    /// Asks no other rank. `summaries` receives this rank's.
    pub fn run_locally(&self, ctx: &Context, summaries: Option<&Tensor>) -> Result<()> {
        let labels = self.criterion.labels.get(ctx, self.criterion.op)?;
        match ctx.backend() {
            _ if self.logits.numel() == 0 => Ok(()),
            Backend::Cpu => cpu::run(ctx, self, &labels, summaries),
            Backend::Cuda(stream) => cuda::run(ctx, stream, self, &labels, summaries),
            Backend::Ascend(stream) => ascend::run(Queue::new(ctx, stream), self, &labels, summaries),
        }
    }
}
