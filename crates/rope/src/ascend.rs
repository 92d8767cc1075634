use backfuse_aclnn::{Array, Queue, operators::RotaryPositionEmbedding};
use backfuse_norm::parts::Rows;
use backfuse_tensor::{DType, Result, Tensor};

use crate::{
    Pairing,
    plan::{Plan, Turn},
};

/// The vendor's operator takes fewer than these.
const ROTARY_LIMIT: usize = 896;
const HEAD_LIMIT: usize = 1000;

/// Returns the sums of the weight's gradient, with a row for each block.
pub fn run(queue: Queue<'_>, plan: &Plan, turn: &Turn, direction: f32) -> Result<Option<Tensor>> {
    // The heads are on the axis along which the angles repeat.
    let are_heads_inner = turn.angles.iter().all(|angles| angles.strides()[2] == 0);
    let tokens_first =
        |tensor| if are_heads_inner { queue.array(tensor) } else { queue.array(tensor).transpose(1, 2) };
    let [batch, tokens, heads, size] = [0, 1, 2, 3].map(|axis| tokens_first(&turn.input).shape()[axis]);
    let blocks = if heads == 0 { Vec::new() } else { queue.blocks(&[batch, tokens], heads * size) };
    let norm = plan.norm.map(|formula| Rows::new(queue, formula, size, [turn.weight.as_ref(), None]));
    let partial = turn.partial(queue.ctx, blocks.len())?;
    for (index, block) in blocks.iter().enumerate() {
        let part = |tensor| tokens_first(tensor).block(block);
        let (input, out) = (part(&turn.input), turn.out.as_ref().map(part));
        let [cos, sin] = turn.angles.each_ref().map(|angles| part(angles).narrow(2, 0, 1));
        let rotation = Rotation { plan, angles: [cos, sin * direction], table_dtype: turn.angles[0].dtype() };
        let Some(norm) = &norm else {
            rotation.apply(&input, &out.expect("nothing else is wanted"), turn.in_place)?;
            continue;
        };
        let as_rows = |heads: &Array<'_>| [heads.numel() / size, size];
        let x = input.reshape(&as_rows(&input));
        let Some(upstream) = turn.upstream.as_ref().map(part) else {
            let normed = queue.produce(x.shape(), plan.dtype, |normed| norm.forward(&x, normed));
            rotation.apply(&normed.reshape(input.shape()), &out.expect("forward has one"), false)?;
            continue;
        };
        let turned =
            queue.produce(input.shape(), plan.dtype, |turned| rotation.apply(&upstream, turned, false));
        let sums = queue.optional(partial.as_ref()).map(|all| all.narrow(0, index, 1).flat());
        let backward = |grad| norm.backward(&x, &turned.reshape(x.shape()), None, [grad, sums]);
        match out {
            Some(out) => out.write_with(|out| backward(Some(out.reshape(x.shape()))))?,
            None => backward(None)?,
        }
    }
    Ok(partial)
}

/// Of heads `[batch, tokens, heads, size]`.
struct Rotation<'a> {
    plan: &'a Plan,
    /// `[batch, tokens, 1, pairs]`.
    angles: [Array<'a>; 2],
    table_dtype: DType,
}

impl<'a> Rotation<'a> {
    fn apply(&self, input: &Array<'a>, out: &Array<'a>, in_place: bool) -> Result<()> {
        let Plan { size, rotary, pairing, .. } = *self.plan;
        if !in_place {
            out.narrow(3, rotary, size - rotary).assign(input.narrow(3, rotary, size - rotary))?;
        }
        let (input, out) = (input.narrow(3, 0, rotary), out.narrow(3, 0, rotary));
        if rotary < ROTARY_LIMIT && input.shape()[2] < HEAD_LIMIT && RotaryPositionEmbedding::is_usable() {
            // It takes one dtype, and rounding the tables would cost distant positions their angles' last bits.
            let dtype = if self.table_dtype == input.dtype() { input.dtype() } else { DType::F32 };
            let run = |out: &Array<'a>| self.run_vendors(&input.cast(dtype), out);
            return match in_place || dtype != out.dtype() {
                true => out.assign(out.queue().produce(out.shape(), dtype, run)),
                false => out.write_with(run),
            };
        }
        let members = |heads: &Array<'a>| {
            [0, 1].map(|member| match pairing {
                Pairing::Half => heads.narrow(3, member * rotary / 2, rotary / 2),
                Pairing::Interleaved => heads.slice(3, member, rotary / 2, 2),
            })
        };
        let ([first, second], [cos, sin]) = (members(&input.wide()), &self.angles);
        let turned = [&first * cos - &second * sin, &second * cos + &first * sin];
        members(&out).iter().zip(turned).try_for_each(|(out, turned)| out.assign(turned))
    }

    /// The batch is folded into the tokens, the one form of table that both modes take at any size.
    fn run_vendors(&self, input: &Array<'a>, out: &Array<'a>) -> Result<()> {
        let [batch, tokens, heads, rotary] = [0, 1, 2, 3].map(|axis| input.shape()[axis]);
        let (mode, axis) = if self.plan.pairing == Pairing::Half { (0, 2) } else { (1, 3) };
        let [cos, sin] = self.angles.each_ref().map(|angles| {
            let once = angles.cast(input.dtype()).transpose(2, axis);
            let mut twice = [batch, tokens, rotary / 2, rotary / 2];
            twice[axis] = 2;
            once.broadcast_to(&twice).reshape(&[1, batch * tokens, 1, rotary]).dense()
        });
        let folded = [1, batch * tokens, heads, rotary];
        RotaryPositionEmbedding::run(
            out.queue(),
            &input.reshape(&folded),
            &cos,
            &sin,
            mode,
            &out.reshape(&folded),
        )
    }
}
