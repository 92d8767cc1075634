//! Each layer of `layers.py`, as a user of backfuse would write it.

use backfuse::*;

pub fn run(layer: &str, inputs: &[Var]) -> Result<Vec<Var>> {
    let plain = NormOptions::default();
    let output = match (layer, inputs) {
        ("llama_norm", [x, weight]) => rms_norm(x, weight, plain),
        ("gemma_norm" | "qwen3_5_norm", [x, weight]) => rms_norm(x, weight, NormOptions::GEMMA),
        ("gpt_oss_norm", [x, weight]) => {
            rms_norm(x, weight, NormOptions { casting: Casting::Gemma, ..plain })
        }
        ("layer_norm", [x, weight, bias]) => layer_norm(x, weight, bias, 1e-6),
        ("qwen3_5_gated_norm", [x, gate, weight]) => gated_rms_norm(x, gate, weight, plain),
        ("qwen3_add_norm", [x, residual, weight]) => {
            return add_rms_norm(x, residual, weight, plain).map(both);
        }
        ("llama_activation", [gate, up]) => swiglu(gate, up),
        ("gemma_activation", [gate, up]) => geglu(gate, up),
        ("llama_mlp" | "gemma_mlp", [x, gate, up, down]) => {
            let options = if layer == "llama_mlp" { GluOptions::SWIGLU } else { GluOptions::GEGLU };
            glu_linear(GluInput::Separate(&x.linear(gate)?, &x.linear(up)?), down, options)
        }
        ("qwen3_moe" | "qwen3_moe_unnormalised", [x, router, gate_up, down]) => {
            let options = RouteOptions { top_k: 3, renormalise: layer == "qwen3_moe" };
            mixture(x, &x.linear(router)?, options, |rows, dispatch| {
                let linear = |rows, weight: &Var| {
                    grouped_matmul(rows, &weight.transpose(1, 2)?, Groups::Offsets(&dispatch.offsets))
                };
                linear(&swiglu_packed(&linear(rows, gate_up)?)?, down)
            })
        }
        ("gpt_oss_moe", [x, router, router_bias, gate_up, gate_up_bias, down, down_bias]) => {
            mixture(x, &x.linear(router)?.add(router_bias)?, RouteOptions::top(3), |rows, dispatch| {
                let linear = |rows, weight, bias| {
                    grouped_matmul(rows, weight, Groups::Offsets(&dispatch.offsets))?
                        .add(&embedding(bias, &dispatch.experts)?)
                };
                let hidden =
                    glu(GluInput::Interleaved(&linear(rows, gate_up, gate_up_bias)?), GluOptions::GPT_OSS)?;
                linear(&hidden, down, down_bias)
            })
        }
        _ => return rotate(layer, inputs).map(both),
    };
    Ok(vec![output?])
}

fn both((first, second): (Var, Var)) -> Vec<Var> {
    vec![first, second]
}

fn mixture(
    x: &Var,
    logits: &Var,
    options: RouteOptions,
    experts: impl Fn(&Var, &Dispatch) -> Result<Var>,
) -> Result<Var> {
    let (weights, chosen) = route(logits, options)?;
    let dispatch = Dispatch::new(&chosen, 16)?;
    unpermute_tokens(&experts(&permute_tokens(x, &dispatch)?, &dispatch)?, &weights, &dispatch)
}

fn rotate(layer: &str, inputs: &[Var]) -> Result<(Var, Var)> {
    let (q, k, plain) = (&inputs[0], &inputs[1], RopeOptions::default());
    let tables = |rotary, theta, scaling| {
        let positions = inputs[inputs.len() - 1].value();
        let listed = positions.to_vec::<i64>()?.into_iter().map(|position| position as usize);
        RopeTables::at(listed, positions.shape(), &RopeFrequencies::new(rotary, theta, scaling)?, q.device())
    };
    let unscaled = |rotary, theta| tables(rotary, theta, RopeScaling::None);
    let llama = |scaling| rope(q, k, &tables(64, 5e4, scaling)?);
    let normed = |norm, tables| rms_norm_rope([q, k], [&inputs[2], &inputs[3]], norm, &tables, plain);
    match layer {
        "llama_rope_default" => llama(RopeScaling::None),
        "llama_rope_linear" => llama(RopeScaling::Linear { factor: 4.0 }),
        "llama_rope_llama3" => llama(RopeScaling::Llama3 {
            factor: 8.0,
            low_freq_factor: 1.0,
            high_freq_factor: 4.0,
            original_max_position_embeddings: 128,
        }),
        "llama_rope_yarn" => llama(RopeScaling::Yarn(Yarn::new(16.0, 128))),
        "gemma_rope" => rope(q, k, &unscaled(256, 1e4)?),
        "glm4_rope" => {
            rope_with(q, k, &unscaled(64, 1e4)?, RopeOptions { pairing: Pairing::Interleaved, ..plain })
        }
        "gpt_oss_rope" => {
            let whole =
                tables(64, 15e4, RopeScaling::Yarn(Yarn { truncate: false, ..Yarn::new(32.0, 4096) }))?;
            let halves = RopeTables { cos: whole.cos.narrow(2, 0, 32)?, sin: whole.sin.narrow(2, 0, 32)? };
            rope_with(q, k, &halves, RopeOptions { rotary: Some(64), ..plain })
        }
        "qwen3_norm_rope" => normed(NormOptions::default(), unscaled(128, 1e4)?),
        "qwen2_vl_rope" => {
            rope(q, k, &unscaled(128, 1e6)?.merge_streams(Sections::Consecutive([16, 24, 24]))?)
        }
        "qwen3_5_norm_rope" => {
            normed(NormOptions::GEMMA, unscaled(64, 1e4)?.merge_streams(Sections::Interleaved([11, 11, 10]))?)
        }
        "qwen3_5_vision_rope" => {
            let tables = RopeTables::for_patches(&[[2, 4, 6], [1, 6, 2]], 2, 72, 1e4, q.device())?;
            rope_with(q, k, &tables, RopeOptions { tokens_first: true, ..plain })
        }
        _ => panic!("no counterpart of {layer}"),
    }
}
