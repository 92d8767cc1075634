//! Direct preference optimisation: a toy model learns to prefer one answer of each pair.

use backfuse::{AdamW, AdamWOptions, DType, Device, Result, Tensor, Var, embedding, linear_log_probs};

const BETA: f32 = 0.5;

fn main() -> Result<()> {
    let device = Device::auto()?;
    let table = Var::randn(&[50, 32], 1.0, 0, DType::F32, device)?;
    let head = Var::randn(&[50, 32], 0.1, 1, DType::F32, device)?.trainable()?;
    // Two chosen answers, then two rejected ones. Prompts and padding have the target -100.
    let inputs = Tensor::from_slice(&[1, 2, 3, 4, 5, 6, 1, 2, 9, 4, 5, 0], &[4, 3], device)?;
    let targets = Tensor::from_slice(&[-100, 3, 7, -100, 6, 8, -100, 9, 7, -100, 2, -100], &[4, 3], device)?;
    let answers = || {
        linear_log_probs(&embedding(&table, &inputs)?, &head, &targets, Default::default())?.0.sum_axes(&[1])
    };

    let reference = backfuse::no_grad(answers)?;
    let mut optimiser =
        AdamW::new(std::slice::from_ref(&head), AdamWOptions { lr: 0.01.into(), ..Default::default() })?;
    let mut losses = Vec::new();
    for _ in 0..20 {
        let gains = answers()?.sub(&reference)?;
        let margins = gains.narrow(0, 0, 2)?.sub(&gains.narrow(0, 2, 2)?)?;
        let loss = margins.scale(BETA)?.log_sigmoid()?.mean()?.scale(-1.0)?;
        loss.backward()?;
        optimiser.step()?;
        optimiser.zero_grad()?;
        losses.push(loss.item()?);
    }
    println!("the loss went from {:.4} to {:.4}", losses[0], losses[19]);
    assert!((losses[0] - 2f32.ln()).abs() < 1e-5 && losses[19] < 0.1);
    Ok(())
}

#[test]
fn it_learns() -> Result<()> {
    main()
}
