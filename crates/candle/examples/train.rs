//! Trains a small decoder on bytes, with candle's tensors, matmul and AdamW and our ops for the rest.
//!
//! It runs in bf16 on the first NVIDIA card if built with `--features cuda`, and otherwise in f32 on the CPU.

use backfuse_candle::{add_rms_norm, embedding, linear_cross_entropy, rms_norm, rope, sdpa, swiglu};
use candle_core::{Device, Module, Result, Tensor};
use candle_nn::{AdamW, Init, Linear, Optimizer, VarBuilder, VarMap, linear_no_bias};

const TEXT: &str = "A fused operator reads its inputs once, and writes only what the next one needs. ";
const VOCABULARY: usize = 256;
const HEADS: usize = 2;
const HEAD_SIZE: usize = 64;
const WIDTH: usize = HEADS * HEAD_SIZE;
const BATCH: usize = 4;
const TOKENS: usize = 64;
const EPS: f32 = 1e-6;

fn main() -> Result<()> {
    train(&Device::cuda_if_available(0)?, 60).map(drop)
}

/// Returns each step's loss.
fn train(device: &Device, steps: usize) -> Result<Vec<f32>> {
    let (vars, dtype) = (VarMap::new(), device.bf16_default_to_f32());
    let model = Model::new(&VarBuilder::from_varmap(&vars, dtype, device))?;
    let mut optimiser = AdamW::new_lr(vars.all_vars(), 2e-3)?;
    println!("training in {} on {:?}", dtype.as_str(), device.location());
    let mut losses = Vec::new();
    for step in 0..steps {
        let bytes = TEXT.bytes().cycle().skip(7 * step).take(BATCH * (TOKENS + 1));
        let ids = Tensor::from_iter(bytes.map(u32::from), device)?.reshape((BATCH, TOKENS + 1))?;
        let loss = model.loss(&ids.narrow(1, 0, TOKENS)?, &ids.narrow(1, 1, TOKENS)?)?;
        let grads = loss.backward()?;
        // On a card, a bad id is reported here, before it can reach the weights.
        backfuse_candle::synchronize(device)?;
        optimiser.step(&grads)?;
        losses.push(loss.to_scalar()?);
        if step % 10 == 0 || step + 1 == steps {
            println!("step {step:3}  loss {:.4}", losses[step]);
        }
    }
    Ok(losses)
}

struct Model {
    /// The output layer too.
    table: Tensor,
    layers: [Layer; 2],
    norm: Tensor,
    cos: Tensor,
    sin: Tensor,
}

impl Model {
    fn new(vars: &VarBuilder) -> Result<Model> {
        let pairs = HEAD_SIZE / 2;
        let angle = |at: usize| (at / pairs) as f32 * 1e4f32.powf(-((at % pairs) as f32) / pairs as f32);
        let angles =
            Tensor::from_iter((0..TOKENS * pairs).map(angle), vars.device())?.reshape((TOKENS, pairs))?;
        Ok(Model {
            table: vars.get_with_hints(
                (VOCABULARY, WIDTH),
                "table",
                Init::Randn { mean: 0.0, stdev: 0.02 },
            )?,
            layers: [Layer::new(&vars.pp(0))?, Layer::new(&vars.pp(1))?],
            norm: vars.get_with_hints(WIDTH, "norm", Init::Const(1.0))?,
            cos: angles.cos()?,
            sin: angles.sin()?,
        })
    }

    fn loss(&self, ids: &Tensor, target: &Tensor) -> Result<Tensor> {
        let mut x = embedding(&self.table, ids)?;
        for layer in &self.layers {
            x = layer.forward(&x, &self.cos, &self.sin)?;
        }
        linear_cross_entropy(&rms_norm(&x, &self.norm, EPS)?, &self.table, target)
    }
}

struct Layer {
    norms: [Tensor; 2],
    qkv: Linear,
    out: Linear,
    gate_up: Linear,
    down: Linear,
}

impl Layer {
    fn new(vars: &VarBuilder) -> Result<Layer> {
        let norm = |name| vars.get_with_hints(WIDTH, name, Init::Const(1.0));
        Ok(Layer {
            norms: [norm("attention_norm")?, norm("mlp_norm")?],
            qkv: linear_no_bias(WIDTH, 3 * WIDTH, vars.pp("qkv"))?,
            out: linear_no_bias(WIDTH, WIDTH, vars.pp("out"))?,
            gate_up: linear_no_bias(WIDTH, 4 * WIDTH, vars.pp("gate_up"))?,
            down: linear_no_bias(2 * WIDTH, WIDTH, vars.pp("down"))?,
        })
    }

    fn forward(&self, x: &Tensor, cos: &Tensor, sin: &Tensor) -> Result<Tensor> {
        let qkv = self.qkv.forward(&rms_norm(x, &self.norms[0], EPS)?)?;
        // Views: none of our ops needs `contiguous`.
        let qkv = qkv.reshape((BATCH, TOKENS, 3 * HEADS, HEAD_SIZE))?.transpose(1, 2)?.chunk(3, 1)?;
        let (q, k) = (rope(&qkv[0], cos, sin)?, rope(&qkv[1], cos, sin)?);
        let heads = sdpa(&q, &k, &qkv[2], None, true, (HEAD_SIZE as f32).powf(-0.5), 1.0)?;
        let attended = self.out.forward(&heads.transpose(1, 2)?.reshape(x.shape())?)?;
        let (normed, x) = add_rms_norm(&attended, x, &self.norms[1], EPS)?;
        x + self.down.forward(&swiglu(&self.gate_up.forward(&normed)?)?)?
    }
}

#[test]
fn the_loss_falls() -> Result<()> {
    let losses = train(&Device::cuda_if_available(0)?, 60)?;
    assert!(losses[0] > 5.0 && losses[59] < 1.0, "{losses:?}");
    Ok(())
}
