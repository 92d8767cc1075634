use backfuse_sdpa::{Causal, Dropout, Masking, Options, Sequences, Window, backward, forward_with};
use pyo3::prelude::*;

use crate::call::{Call, Done, Outcome};

pub fn sdpa(call: &Call<'_>) -> PyResult<Outcome> {
    let causal = match (call.option("is_causal")?, call.option("bottom_right")?) {
        (false, false) => Causal::No,
        (true, false) => Causal::TopLeft,
        (true, true) => Causal::BottomRight,
        (false, true) => return Err(call.refusal("bottom_right", "set", "`is_causal` with it")),
    };
    let reach = |side| Ok::<_, PyErr>(call.option::<Option<usize>>(side)?.unwrap_or(usize::MAX));
    let (window, probability) =
        (Window { before: reach("before")?, after: reach("after")? }, call.option("dropout_p")?);
    let options = Options {
        causal,
        scale: call.option("scale")?,
        window: Some(window).filter(|window| window.before.min(window.after) < usize::MAX),
        softcap: call.option("softcap")?,
        dropout: Some(Dropout { probability, seed: 0 }),
        deterministic: call.option("deterministic")?,
    };
    let (sequences, needs) = (call.object::<Sequences>("sequences")?, call.needs());
    call.run(&["q", "k", "v", "attn_mask?", "seed?"], |ctx, inputs, [mask, seed_offset]| {
        let (out, saved) = forward_with(
            ctx,
            inputs,
            Masking { mask, sequences: sequences.as_deref(), seed_offset },
            options,
            needs,
        )?;
        Ok(Done::new([out]).with_simple_backward(saved, backward))
    })
}

pub fn sequences(call: &Call<'_>) -> PyResult<Outcome> {
    let offsets = |name| {
        let listed = call.option::<Bound<'_, PyAny>>(name)?.call_method0("tolist")?;
        listed
            .extract::<Vec<usize>>()
            .map_err(|_| call.refusal(name, &listed, "a list of integers from 0 on"))
    };
    let (queries, keys) = (offsets("offsets")?, offsets("key_offsets")?);
    call.run(&[], |ctx, [], []| {
        Ok(Done::new([]).with_object(Sequences::with_keys(&queries, &keys, ctx.device())?))
    })
}
