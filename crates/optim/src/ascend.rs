//! Composed: the vendor's AdamW takes its learning rate from the host, and cannot be told to skip a step.

use backfuse_aclnn::{Array, Queue};
use backfuse_tensor::{DType, Result, Scalar, Tensor};

use crate::{Pass, clip::EPS};

pub(crate) fn adamw(queue: Queue<'_>, pass: Pass<'_>) -> Result<()> {
    let Pass { weights, grad, state, step, options, zero_grad } = pass;
    let (lr, grad_scale, step) =
        (queue.scalar(&options.lr), queue.scalar(&options.grad_scale), queue.scalar(step));
    // `1 - beta^step` by way of tanh, which keeps its digits while the power is near 1.
    let correction = |beta: f64| {
        let tanh = (&step * (-0.5 * beta.ln()) as f32).tanh();
        &tanh * 2.0 / (tanh + 1.0)
    };
    let (decay, rate) = (&lr * -options.weight_decay + 1.0, &lr / correction(options.betas[0]));
    let (root, is_skipped) =
        (correction(options.betas[1]).sqrt(), queue.is_faulted() | is_not_finite(&grad_scale));
    let [[kept1, taken1], [kept2, taken2]] = options.betas.map(|beta| [beta as f32, (1.0 - beta) as f32]);

    queue.blocks(&[weights.numel()], 1).iter().try_for_each(|block| {
        let part = |tensor| queue.array(tensor).flat().block(block);
        let update =
            |old: &Array<'_>, new: &Array<'_>| old.assign(is_skipped.choose(old, new.cast(old.dtype())));
        let (weights, master, given_grad) = (part(weights), state.master.as_ref().map(part), part(grad));
        let grad = &given_grad * &grad_scale;
        let mean = part(&state.mean) * kept1 + &grad * taken1;
        let square = part(&state.mean_square) * kept2 + &grad * taken2 * grad;
        let given = weights.wide();
        let precise = master.iter().fold(given, |given, master| {
            master.rounded(weights.dtype()).equals(&given).choose(master, given)
        });
        let moved = precise * &decay - &mean * &rate / (square.sqrt() / &root + options.eps);
        update(&part(&state.mean), &mean)?;
        update(&part(&state.mean_square), &square)?;
        master.iter().chain([&weights]).try_for_each(|old| update(old, &moved))?;
        if zero_grad { given_grad.assign(0.0) } else { Ok(()) }
    })
}

pub fn clip(
    queue: Queue<'_>,
    out: &Tensor,
    squares: &Tensor,
    grad_scale: &Scalar,
    largest: f32,
) -> Result<()> {
    let grad_scale = queue.scalar(grad_scale);
    let norm = queue.array(squares).sqrt() * &grad_scale;
    let is_skipped = is_not_finite(&norm);
    let factor = (queue.constant(largest, DType::F32) / (&norm + EPS)).min(1.0) * grad_scale;
    let (factor, taken) =
        (is_skipped.choose(&norm, factor), is_skipped.choose(0.0, queue.constant(1.0, DType::F32)));
    (0..)
        .zip([norm, factor, taken])
        .try_for_each(|(at, value)| queue.array(out).narrow(0, at, 1).assign(value))
}

fn is_not_finite<'a>(value: &Array<'a>) -> Array<'a> {
    (value * 0.0).is_nan()
}
