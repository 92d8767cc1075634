//! Group relative policy optimisation: clipped updates on one group of sampled answers, with an entropy bonus.

use backfuse::{
    AdamW, AdamWOptions, DType, Device, LogProbOptions, Result, Tensor, Var, embedding, linear_log_probs,
};

const CLIP: f32 = 0.2;
const ENTROPY_BONUS: f32 = 0.01;

fn main() -> Result<()> {
    let device = Device::auto()?;
    let table = Var::randn(&[50, 32], 1.0, 0, DType::F32, device)?;
    let head = Var::randn(&[50, 32], 0.1, 1, DType::F32, device)?.trainable()?;
    // Four answers to the prompt `1`, sampled at this temperature, and their rewards.
    let options = LogProbOptions { temperature: 0.7, ..Default::default() };
    let inputs = Tensor::from_slice(&[1, 2, 1, 3, 1, 4, 1, 5], &[4, 2], device)?;
    let targets = Tensor::from_slice(&[2, 6, 3, 7, 4, 8, 5, 9], &[4, 2], device)?;
    let rewards = Var::from_slice(&[1.0f32, 0.0, 0.0, 1.0], &[4, 1], device)?;
    let policy = || linear_log_probs(&embedding(&table, &inputs)?, &head, &targets, options.clone());

    let (advantages, sampled) = (rewards.sub(&rewards.mean()?)?, backfuse::no_grad(policy)?.0);
    let mut optimiser = AdamW::new(std::slice::from_ref(&head), AdamWOptions::default())?;
    for _ in 0..10 {
        let (log_probs, entropy) = policy()?;
        let ratio = log_probs.sub(&sampled)?.exp()?;
        let gain =
            ratio.mul(&advantages)?.minimum(&ratio.clamp(1.0 - CLIP, 1.0 + CLIP)?.mul(&advantages)?)?;
        gain.add(&entropy.scale(ENTROPY_BONUS)?)?.mean()?.scale(-1.0)?.backward()?;
        optimiser.step()?;
        optimiser.zero_grad()?;
    }
    let changes = policy()?.0.sub(&sampled)?.sum_axes(&[1])?.value().to_f32_vec()?;
    println!("the answers' log-probabilities changed by {changes:.2?}");
    assert!(changes[0].min(changes[3]) > 0.0 && changes[1].max(changes[2]) < 0.0);
    Ok(())
}

#[test]
fn it_learns() -> Result<()> {
    main()
}
