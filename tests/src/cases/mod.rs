//! The cases of each op.

mod adamw;
mod elementwise;
mod embed;
mod grouped;
mod l1;
mod linear;
mod loss;
mod matmul;
mod moe;
mod norm;
mod rope;
mod round;
mod sdpa;
mod swiglu;

use backfuse::DType;
use proptest::{prelude::*, sample::select};

use crate::Op;

/// Every op.
pub static OPS: [Op; 45] = [
    loss::logits::PLAIN,
    loss::logits::UNREDUCED,
    loss::logits::OPTIONS,
    loss::logits::SOFT_LABELS,
    loss::logits::SOFTMAX,
    loss::linear::LOSS,
    loss::linear::HALF_IGNORED,
    loss::linear::LOG_PROBS,
    loss::sharded::OP,
    norm::RMS,
    norm::ADD,
    norm::GATED,
    norm::LAYER,
    rope::PLAIN,
    rope::INTERLEAVED,
    rope::PARTIAL,
    rope::IN_PLACE,
    rope::VISION,
    rope::NORMED,
    swiglu::PLAIN,
    swiglu::GEGLU,
    swiglu::CLAMPED,
    swiglu::LINEAR,
    sdpa::OP,
    sdpa::FULL,
    sdpa::REPEATABLE,
    sdpa::PACKED,
    sdpa::FULL_REPEATABLE,
    sdpa::WINDOWED,
    sdpa::MASKED,
    sdpa::BIASED,
    sdpa::CAPPED,
    sdpa::DROPOUT,
    embed::EMBEDDING,
    embed::GRADIENT,
    embed::FREQUENT,
    matmul::OP,
    linear::OP,
    grouped::OP,
    moe::ROUTE,
    moe::DISPATCH,
    elementwise::OP,
    l1::OP,
    round::OP,
    adamw::OP,
];

/// Mostly small, sometimes 0 or 1, and now and then up to `most`.
fn size(most: usize) -> impl Strategy<Value = usize> + Clone {
    prop_oneof![1 => 0..=1usize, 6 => 1..=most.min(20), 5 => 1..=most]
}

/// As `size`, but never 0, and often a multiple of the vector widths.
fn width(most: usize) -> impl Strategy<Value = usize> + Clone {
    prop_oneof![size(most).prop_map(|size| size.max(1)), (1..=most / 8).prop_map(|eighths| eighths * 8)]
}

fn index_dtype() -> impl Strategy<Value = DType> {
    select(&[DType::I32, DType::I64][..])
}

/// `dtype`, or f32 beside it.
fn same_or_f32(dtype: DType) -> impl Strategy<Value = DType> {
    select(vec![dtype, DType::F32])
}
