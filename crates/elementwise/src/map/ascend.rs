use std::f32::consts::LN_2;

use backfuse_aclnn::{
    Array, Queue,
    operators::{Add, Mul, Sub},
};
use backfuse_tensor::{Result, Tensor};

use super::{Formula, Map, When};

pub(super) fn run(queue: Queue<'_>, map: &Map<'_>, out: &Tensor) -> Result<()> {
    let operands = map.operands.map(|operand| queue.array(operand.unwrap_or(out)).broadcast_to(out.shape()));
    queue.blocks(out.shape(), 1).iter().try_for_each(|block| {
        let (out, [a, b]) =
            (queue.array(out).block(block), operands.each_ref().map(|operand| operand.block(block)));
        let (a, b) = (a.without_repeats(), b.without_repeats());
        // The vendor rounds these once if all have one dtype, and spares the passes that widening takes.
        let is_direct = a.dtype() == out.dtype()
            && b.dtype() == out.dtype()
            && (a.shape() == out.shape() || b.shape() == out.shape());
        match (map.formula, map.when) {
            (Formula::Constant, When::IfFaulted) => out.fill_where(&queue.is_faulted(), map.constants[0]),
            (Formula::Constant, _) => out.assign(map.constants[0]),
            // Adding -0 changes no bit.
            (Formula::Add, When::UnlessFaulted) => out.add_assign(&queue.is_faulted().choose(-0.0, b)),
            (Formula::Mul, _) if map.operands[0].is_none() => out.mul_assign(&b),
            (Formula::Add, _) if is_direct => Add::run(queue, &a, &b, &out),
            (Formula::Sub, _) if is_direct => Sub::run(queue, &a, &b, &out),
            (Formula::Mul, _) if is_direct => Mul::run(queue, &a, &b, &out),
            (Formula::Copy, _) => out.assign(a),
            _ => out.assign(evaluate(map, &a.wide(), &b)),
        }
    })
}

fn evaluate<'a>(map: &Map<'_>, a: &Array<'a>, b: &Array<'a>) -> Array<'a> {
    let [low, high] = map.constants;
    // At most 1, so nothing overflows.
    let decay = |rate: f32| (a.abs() * -rate).exp();
    let bell = |decay: Array<'a>| {
        let sum = &decay + 1.0;
        decay / (&sum * &sum)
    };
    match map.formula {
        Formula::Constant | Formula::Copy => unreachable!("they compute nothing"),
        Formula::Scale => a * low,
        Formula::Exp => a.exp(),
        // The vector units flush subnormal numbers to 0, so those are scaled up first.
        Formula::Log => a.is_below(f32::MIN_POSITIVE).choose((a * 2f32.powi(24)).ln() - 24.0 * LN_2, a.ln()),
        Formula::Tanh => a.tanh(),
        Formula::Sigmoid => a.sigmoid(),
        Formula::LogSigmoid => a.min(0.0) - decay(1.0).ln_1p(),
        Formula::Clamp => a.clamp(low, high),
        Formula::Add => a + b,
        Formula::Mul => a * b,
        Formula::Sub => a - b,
        Formula::Div => a / b,
        Formula::Minimum => (a.is_below(b) | a.is_nan()).choose(a, b.wide()),
        Formula::MinimumSlope => a.equals(b).choose(0.5, a.is_above(b).choose(0.0, 1.0)),
        Formula::TanhBackward => b * (bell(decay(2.0)) * 4.0),
        Formula::SigmoidBackward => b * bell(decay(1.0)),
        Formula::LogSigmoidBackward => b * (-a).sigmoid(),
        Formula::ClampBackward => (a.is_below(low) | a.is_above(high)).choose(0.0, b),
    }
}
