use backfuse_sdpa::{Causal, Dropout, Masking, Options, Sequences, Window, backward, forward_with};
use backfuse_tensor::{Backend, Error};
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
        dropout: call.option::<Option<i64>>("seed")?.map(|seed| Dropout { probability, seed: seed as u64 }),
        deterministic: call.option("deterministic")?,
    };
    let (sequences, needs) = (call.object::<Sequences>("sequences")?, call.needs());
    call.run(&["q", "k", "v", "attn_mask?"], |ctx, inputs, [mask]| {
        if let (Backend::Cuda(stream), Some(_)) = (ctx.backend(), options.dropout)
            && stream.is_capturing()?
        {
            let expected = "0 in a CUDA graph, whose replays would all drop the same probabilities";
            return Err(Error::argument("sdpa", "dropout_p", probability, expected));
        }
        let (out, saved) =
            forward_with(ctx, inputs, Masking { mask, sequences: sequences.as_deref() }, options, needs)?;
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
