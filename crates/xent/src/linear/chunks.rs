//! Cutting the tokens into chunks whose logits fit the scratch.

use backfuse_core::pool::largest_within;
use backfuse_matmul::{Destination, Epilogue, product_into};
use backfuse_tensor::{Backend, Context, Error, Result, Scalar, Tensor};

use crate::{
    criterion::{Criterion, Results},
    rows::{NPU_BYTES_PER_LOGIT, Pass, SUMMARY_BYTES, Tokens},
    tokens::kept_first,
};

const MIB: usize = 1 << 20;

/// Rows of logits start at multiples of this many elements, without which a GPU's matmul is several times slower.
const PITCH_MULTIPLE: usize = 64;

/// Chunks are whole tiles of a GPU's matmul where they can be.
const TILE_ROWS: usize = 128;

/// How the fused loss spends memory and time. None of it changes a result by more than rounding.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Chunking {
    /// The most that it holds besides the inputs, the outputs, the gradients and an f32 sum for the weight's.
    /// Where one chunk can do without that sum, it may use the sum's room too.
    /// The default is 128 MiB on the CPU, and 1 GiB on an accelerator.
    pub scratch_bytes: Option<usize>,
    /// The most tokens in a chunk, if fewer than the scratch has room for.
    pub most_tokens: Option<usize>,
    /// A promise that at most this many tokens are not ignored, so that an accelerator can skip the rest. The CPU
    /// always skips them. Breaking it is reported as a bad index is.
    pub most_kept: Option<usize>,
    /// Keeps nothing between forward and backward, which costs a fourth matrix product. The weight's gradient
    /// then goes into an f32 main gradient with no sum of its own, however many chunks there are.
    pub recompute: bool,
    /// Lets a GPU cut f32 inputs to 11 significant bits.
    pub allow_tf32: bool,
}

pub(super) struct Plan {
    /// The tokens with the kept ones first, unless all are computed in their own order.
    order: Option<Tensor>,
    /// How many of those are computed, and how many at once.
    computed: usize,
    pub height: usize,
    workspace: usize,
    matmul: backfuse_matmul::Options,
}

impl Plan {
    /// `sums_weight` says whether several chunks would have forward sum the weight's gradient in f32.
    pub fn new(
        ctx: &Context,
        criterion: &Criterion,
        weight: &Tensor,
        chunking: Chunking,
        sums_weight: bool,
    ) -> Result<Plan> {
        let (tokens, most_kept) = (criterion.tokens(), chunking.most_kept.unwrap_or(usize::MAX));
        let may_skip =
            most_kept < tokens || matches!(criterion.kept, Some(Scalar::Host(kept)) if kept < tokens as f32);
        let list = || {
            kept_first(
                ctx,
                &criterion.labels.get(ctx, criterion.op)?,
                criterion.options.ignore_index,
                most_kept,
            )
        };
        let (order, computed) = may_skip
            .then(list)
            .transpose()?
            .map_or((None, tokens), |(order, computed)| (Some(order), computed));

        // Sizes are those of the widest shard, so that all ranks cut alike.
        let (classes, width, size) = (criterion.classes.widest, weight.shape()[1], weight.dtype().size());
        let ranks = criterion.classes.group.as_ref().map_or(0, |group| group.size());
        let (budget, workspace) = match ctx.backend() {
            Backend::Cpu => {
                let budget = chunking.scratch_bytes.unwrap_or(128 * MIB);
                (budget, (budget / 6).max(2 * MIB + 13 * classes))
            }
            Backend::Cuda(_) => {
                let budget = chunking.scratch_bytes.unwrap_or(1024 * MIB);
                // Products of odd sizes pass through padded copies and f32 sums.
                let is_ragged = size == 2 && !(classes | width).is_multiple_of(8);
                (budget, if is_ragged { budget / 8 } else { (budget / 64).min(32 * MIB) })
            }
            Backend::Ascend(_) => {
                let budget = chunking.scratch_bytes.unwrap_or(1024 * MIB);
                (budget, (budget / 4).min(256 * MIB).max(NPU_BYTES_PER_LOGIT * classes))
            }
        };
        // Results, upstream values, the order and summaries for each token; copies of class weights; the bias's sums.
        let fixed =
            workspace + tokens * (48 + 2 * ranks * SUMMARY_BYTES) + criterion.classes.all * 4 + classes * 48;
        // A row may also need its hidden state, that state's gradient, and sort keys or an f32 copy for other ranks.
        let beside =
            2 * width * size + 64 + if ranks > 0 { 4 * width + 2 * ranks * SUMMARY_BYTES } else { 0 };
        let logits = pitch(ctx, classes) * size;
        // The pool rounds each block up by at most a sixteenth.
        let rows_within = |bytes: usize| {
            let room = bytes.saturating_sub(fixed + fixed / 16);
            largest_within(room / (logits + beside + beside / 16) * logits) / logits
        };
        // One chunk needs no such sum, and may have its memory instead.
        let is_one_chunk = sums_weight && computed <= rows_within(budget.saturating_add(4 * classes * width));
        let most = if is_one_chunk && computed <= chunking.most_tokens.unwrap_or(usize::MAX) {
            computed.max(1)
        } else {
            rows_within(budget)
        };
        if most == 0 {
            let expected =
                format_args!("room for one token's logits beside the {fixed} bytes that this call needs");
            return Err(Error::argument(criterion.op, "scratch_bytes", budget, expected));
        }
        let most = most.min(chunking.most_tokens.unwrap_or(usize::MAX));
        let even = computed.div_ceil(computed.div_ceil(most).max(1)).max(1);
        let height = Some(even.next_multiple_of(TILE_ROWS))
            .filter(|&tiled| tiled <= most.min(computed))
            .unwrap_or(even);
        Ok(Plan {
            order,
            computed,
            height,
            workspace,
            matmul: backfuse_matmul::Options { allow_tf32: chunking.allow_tf32 },
        })
    }

    /// `ctx`, for the ops that work on a chunk.
    pub fn context(&self, ctx: &Context) -> Context {
        ctx.clone().with_temporary_bytes(self.workspace)
    }

    pub fn chunks(&self) -> usize {
        self.computed.div_ceil(self.height)
    }

    /// Whether some tokens are in no chunk, or not in their own order.
    pub fn reorders(&self) -> bool {
        self.order.is_some()
    }

    pub fn pass<'a>(&self, criterion: &'a Criterion, chunk: &'a Chunk) -> Pass<'a> {
        Pass {
            tokens: &chunk.tokens,
            padded: true,
            workspace: self.workspace,
            ..Pass::over(criterion, &chunk.logits)
        }
    }

    /// Writes the results of the tokens that are in no chunk. They are ignored, so their logits are not read.
    pub fn report_skipped(
        &self,
        ctx: &Context,
        criterion: &Criterion,
        buffer: &Tensor,
        results: &Results,
    ) -> Result<()> {
        let Some(order) = &self.order else { return Ok(()) };
        let (classes, starts) =
            (criterion.classes.own.len(), (self.computed..order.numel()).step_by(self.height.max(4096)));
        starts.into_iter().try_for_each(|start| {
            let rows = self.height.max(4096).min(order.numel() - start);
            let unread = buffer.narrow(0, 0, 1)?.narrow(1, 0, classes)?.broadcast_to(&[rows, classes])?;
            let tokens = Tokens::Listed(order.narrow(0, start, rows)?);
            let pass = Pass {
                tokens: &tokens,
                padded: true,
                results: Some(results),
                workspace: 0,
                ..Pass::over(criterion, &unread)
            };
            pass.run_ignored(ctx)
        })
    }

    pub fn product(
        &self,
        ctx: &Context,
        a: &Tensor,
        b: &Tensor,
        out: &Tensor,
        epilogue: Epilogue<'_>,
    ) -> Result<()> {
        product_into(ctx, a, b, Destination { out, epilogue, workspace: self.workspace }, self.matmul)
    }
}

/// An NPU's operators would copy a matrix that has gaps.
fn pitch(ctx: &Context, classes: usize) -> usize {
    if matches!(ctx.backend(), Backend::Ascend(_)) {
        classes
    } else {
        classes.next_multiple_of(PITCH_MULTIPLE)
    }
}

/// The inputs as matrices.
pub(super) struct Layer<'a> {
    pub plan: &'a Plan,
    pub hidden: Tensor,
    pub weight: Tensor,
    pub bias: Option<Tensor>,
}

pub(super) struct Chunk {
    pub tokens: Tokens,
    pub hidden: Tensor,
    /// Its rows of the buffer, and those without their padding.
    pub padded: Tensor,
    pub logits: Tensor,
}

impl Layer<'_> {
    /// Room for one chunk's logits.
    pub fn buffer(&self, ctx: &Context) -> Result<Tensor> {
        ctx.empty(&[self.plan.height, pitch(ctx, self.weight.shape()[0])], self.weight.dtype())
    }

    pub fn compute_logits(&self, ctx: &Context, chunk: &Chunk) -> Result<()> {
        let epilogue = self.bias.as_ref().map_or(Epilogue::None, Epilogue::Bias);
        self.plan.product(ctx, &chunk.hidden, &self.weight.transpose(0, 1)?, &chunk.logits, epilogue)
    }

    pub fn chunk(&self, ctx: &Context, buffer: &Tensor, index: usize) -> Result<Chunk> {
        let rows = index * self.plan.height..self.plan.computed.min((index + 1) * self.plan.height);
        let (tokens, hidden) = match self
            .plan
            .order
            .as_ref()
            .map(|order| order.narrow(0, rows.start, rows.len()))
            .transpose()?
        {
            Some(listed) => (
                Tokens::Listed(listed.clone()),
                backfuse_embed_grad_add::forward(ctx, &self.hidden, &listed, Default::default())?.0,
            ),
            None => (Tokens::From(rows.start), self.hidden.narrow(0, rows.start, rows.len())?),
        };
        let padded = buffer.narrow(0, 0, rows.len())?;
        Ok(Chunk { tokens, hidden, logits: padded.narrow(1, 0, self.weight.shape()[0])?, padded })
    }
}
