use backfuse_rope::{
    Frequencies, HeadNorm, Options, Pairing, Scaling, Sections, Tables, Yarn, backward, forward,
};
use backfuse_tensor::{Context, Result, Tensor};
use pyo3::{prelude::*, types::PyDict};

use crate::call::{Call, Done, Outcome};

fn options(call: &Call<'_>) -> PyResult<Options> {
    Ok(Options {
        pairing: if call.option("interleaved")? { Pairing::Interleaved } else { Pairing::Half },
        rotary: call.option("rotary")?,
        tokens_first: call.option("tokens_first")?,
        in_place: false,
    })
}

pub fn rope(call: &Call<'_>) -> PyResult<Outcome> {
    // The old tensors would keep their history but not their values, and so could give a wrong gradient.
    let in_place = call.option("in_place")? && call.needs == 0;
    let (options, needs) = (Options { in_place, ..options(call)? }, call.needs());
    call.run(&["q", "k", "cos", "sin"], |ctx, tensors, []| rotate(ctx, tensors, None, options, needs))
}

pub fn rms_norm_rope(call: &Call<'_>) -> PyResult<Outcome> {
    let (options, norm, needs) = (options(call)?, super::norms::options(call)?, call.needs());
    call.run(&["q", "k", "q_weight", "k_weight", "cos", "sin"], |ctx, [q, k, of_q, of_k, cos, sin], []| {
        rotate(ctx, [q, k, cos, sin], Some(HeadNorm { weights: [of_q, of_k], options: norm }), options, needs)
    })
}

fn rotate(
    ctx: &Context,
    [q, k, cos, sin]: [&Tensor; 4],
    norm: Option<HeadNorm<'_>>,
    options: Options,
    needs: [bool; 4],
) -> Result<Done> {
    let (turned, saved) =
        forward(ctx, [q, k], norm, &Tables { cos: cos.clone(), sin: sin.clone() }, options, needs)?;
    Ok(Done::new(turned).with_backward(saved, |ctx, saved, upstream| {
        backward(ctx, saved, [upstream[0].as_ref(), upstream[1].as_ref()], [false; 2])
    }))
}

fn done(Tables { cos, sin }: Tables) -> Done {
    Done::new([cos, sin])
}

pub fn tables(call: &Call<'_>) -> PyResult<Outcome> {
    let (positions, shape): (Vec<usize>, Vec<usize>) = (call.option("positions")?, call.option("shape")?);
    let (rotary, theta, scaling) = (call.option("rotary")?, call.option("theta")?, scaling(call)?);
    call.run(&[], |ctx, [], []| {
        Tables::at(positions.into_iter(), &shape, &Frequencies::new(rotary, theta, scaling)?, ctx.device())
            .map(done)
    })
}

/// From a mapping like transformers' `rope_parameters`. A key that would be ignored is refused.
fn scaling(call: &Call<'_>) -> PyResult<Scaling> {
    let given = call.option::<Bound<'_, PyDict>>("scaling")?.copy()?;
    let take = |key: &str| given.call_method1("pop", (key, given.py().None()));
    let number = |key: &str| take(key)?.extract::<Option<f64>>();
    let required =
        |key: &str| number(key)?.ok_or_else(|| call.refusal("scaling", format_args!("without {key}"), "it"));
    let context = || Ok::<_, PyErr>(required("original_max_position_embeddings")? as usize);
    let scaling = match take("rope_type")?.extract::<Option<String>>()?.as_deref() {
        None | Some("default") => Scaling::None,
        Some("linear") => Scaling::Linear { factor: required("factor")? },
        Some("llama3") => Scaling::Llama3 {
            factor: required("factor")?,
            low_freq_factor: required("low_freq_factor")?,
            high_freq_factor: required("high_freq_factor")?,
            original_max_position_embeddings: context()?,
        },
        Some("yarn") => {
            let usual = Yarn::new(required("factor")?, context()?);
            Scaling::Yarn(Yarn {
                beta_fast: number("beta_fast")?.unwrap_or(usual.beta_fast),
                beta_slow: number("beta_slow")?.unwrap_or(usual.beta_slow),
                truncate: take("truncate")?.extract::<Option<bool>>()?.unwrap_or(usual.truncate),
                attention_factor: number("attention_factor")?.unwrap_or(usual.attention_factor),
                ..usual
            })
        }
        Some(other) => return Err(call.refusal("rope_type", other, "default, linear, llama3 or yarn")),
    };
    match given.is_empty() {
        true => Ok(scaling),
        false => Err(call.refusal(
            "scaling",
            format_args!("given {given}"),
            "only the keys that its `rope_type` uses",
        )),
    }
}

pub fn patch_tables(call: &Call<'_>) -> PyResult<Outcome> {
    let grids: Vec<[usize; 3]> = call.option("grids")?;
    let (merge, size, theta) = (call.option("merge")?, call.option("size")?, call.option("theta")?);
    call.run(&[], |ctx, [], []| Tables::for_patches(&grids, merge, size, theta, ctx.device()).map(done))
}

pub fn merge_streams(call: &Call<'_>) -> PyResult<Outcome> {
    let counts = call.option("sections")?;
    let sections = if call.option("interleaved")? {
        Sections::Interleaved(counts)
    } else {
        Sections::Consecutive(counts)
    };
    call.run(&["cos", "sin"], |_, [cos, sin], []| {
        Tables { cos: cos.clone(), sin: sin.clone() }.merge_streams(sections).map(done)
    })
}
