//! Rotary position embedding by half rotation: element `i` of a head turns with element `i + size / 2`.

mod cpu;
mod cuda;
pub mod reference;
mod tables;

#[doc(hidden)]
pub use cuda::programs as cuda_programs;
pub use tables::Tables;

use backfuse_elementwise::aligned_rows;
use backfuse_tensor::{Backend, Context, DType, Dims, Result, SavedTensor, Tensor};

const OP: &str = "rope";

/// What [`backward`] needs.
pub struct Saved {
    tables: [SavedTensor; 2],
    shapes: [Dims; 2],
    dtype: DType,
}

/// One tensor to rotate.
struct Turn {
    /// `[batch, heads, tokens, size]`, with a dense last axis.
    input: Tensor,
    /// Without gaps, and with heads and tokens in the order that `input` has them.
    out: Tensor,
}

/// Rotates `q [batch, heads, tokens, size]` and `k`, which may have another number of heads.
pub fn forward(ctx: &Context, q: &Tensor, k: &Tensor, tables: &Tables) -> Result<([Tensor; 2], Saved)> {
    let (check, Tables { cos, sin }) = (ctx.begin(OP, q), tables);
    check.float("q", q)?;
    let [batch, _, tokens, size] = check.axes("q", q, "[batch, heads, tokens, size]")?;
    check.require(size.is_multiple_of(2), "q", q, "an even head size")?;
    let [_, key_heads, ..] = check.axes::<4>("k", k, "[batch, heads, tokens, size]")?;
    check.dtype("k", k, q.dtype())?;
    check.shape("k", k, &[batch, key_heads, tokens, size])?;
    check.float("cos", cos)?;
    let fits = [&[tokens, size][..], &[1, tokens, size], &[batch, tokens, size]].contains(&cos.shape());
    check.require(
        fits,
        "cos",
        cos,
        format_args!("shape [{tokens}, {size}] or [{batch}, {tokens}, {size}]"),
    )?;
    check.like("sin", sin, cos)?;

    let rotated =
        rotate(ctx, [Some(q), Some(k)], [cos, sin], 1.0)?.map(|out| out.expect("an output for each input"));
    Ok((
        rotated,
        Saved {
            tables: [cos.save(), sin.save()],
            shapes: [q.shape().into(), k.shape().into()],
            dtype: q.dtype(),
        },
    ))
}

impl Saved {
    /// Fails if [`backward`] would refuse.
    pub fn check(&self) -> Result<()> {
        self.tables.iter().try_for_each(|table| table.check(OP))
    }
}

/// The gradients of `q` and `k`, for whichever has an upstream gradient. The tables get none.
pub fn backward(ctx: &Context, saved: &Saved, upstream: [Option<&Tensor>; 2]) -> Result<[Option<Tensor>; 2]> {
    let Some(subject) = upstream[0].or(upstream[1]) else { return Ok([None, None]) };
    let check = ctx.begin("rope_backward", subject);
    for (upstream, shape) in upstream.iter().zip(&saved.shapes) {
        upstream.iter().try_for_each(|upstream| {
            check.shape("upstream", upstream, shape).and(check.dtype("upstream", upstream, saved.dtype))
        })?;
    }
    rotate(ctx, upstream, [&saved.tables[0].get(ctx, OP)?, &saved.tables[1].get(ctx, OP)?], -1.0)
}

/// `direction` multiplies the sine. At least one input is given.
fn rotate(
    ctx: &Context,
    inputs: [Option<&Tensor>; 2],
    tables: [&Tensor; 2],
    direction: f32,
) -> Result<[Option<Tensor>; 2]> {
    let subject = inputs[0].or(inputs[1]).expect("an input");
    let (batch, tokens, size) = (subject.shape()[0], subject.shape()[2], subject.shape()[3]);
    let pack = ctx.pack_len(&subject.narrow(3, 0, size / 2)?);
    let prepare = |input: &Tensor| {
        let (input, heads) = (aligned_rows(ctx, input, pack)?, input.shape()[1]);
        let out = match input.strides()[1] < input.strides()[2] {
            true => ctx.empty(&[batch, tokens, heads, size], input.dtype())?.transpose(1, 2)?,
            false => ctx.empty_like(&input)?,
        };
        Ok(Turn { input, out })
    };
    let turns = [inputs[0].map(prepare).transpose()?, inputs[1].map(prepare).transpose()?];
    // As `[batch, 1, tokens, size]`.
    let table =
        |table| aligned_rows(ctx, table, pack)?.broadcast_to(&[1, batch, tokens, size])?.transpose(0, 1);
    let tables = [table(tables[0])?, table(tables[1])?];
    match ctx.backend() {
        _ if tables[0].numel() == 0 => {}
        Backend::Cpu => turns.iter().flatten().try_for_each(|turn| cpu::rotate(turn, &tables, direction))?,
        Backend::Cuda(stream) => cuda::rotate(stream, &turns, &tables, pack, direction)?,
    }
    Ok(turns.map(|turn| turn.map(|turn| turn.out)))
}
