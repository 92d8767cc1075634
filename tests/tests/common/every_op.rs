//! Every op on any two tensors, for tests of what the checks let through.

use backfuse::{ops::xent::backward_from_softmax, *};

/// `n` is below 5, or else absurd.
pub fn every_op(a: &Var, b: &Var, n: usize) -> Result<Vec<Result<Var>>> {
    let (device, tokens) = (a.device(), &a.shape()[..a.shape().len().saturating_sub(1)]);
    let (ctx, target) =
        (Context::current(device)?, Tensor::from_slice(&[0i64], &[], device)?.broadcast_to(tokens)?);
    let stated = RopeOptions { rotary: Some(n), tokens_first: n % 4 == 2, ..RopeOptions::default() };
    Ok(vec![
        cross_entropy(a, b.value(), XentOptions::default()),
        cross_entropy(
            a,
            b.value(),
            XentOptions {
                axis: (n as isize).wrapping_sub(2),
                use_softmax: n.is_multiple_of(2),
                ..Default::default()
            },
        ),
        cross_entropy(a, a.value(), XentOptions { weight: Some(b.value().clone()), ..Default::default() }),
        linear_cross_entropy(a, a, b.value(), XentOptions::default()),
        linear_cross_entropy(a, b, &target, XentOptions::default()),
        linear_log_probs(a, Head { bias: Some(b), ..Head::from(a) }, &target, Default::default())
            .map(|(_, entropy)| entropy),
        backward_from_softmax(&ctx, a.value(), b.value(), a.value(), 0, a.dtype()).map(Var::from),
        concat(&[a, b], n),
        a.sum_axes(b.shape()),
        a.div(b),
        a.minimum(b),
        a.clamp(n as f32, 2.0),
        rms_norm(a, b, NormOptions::default()),
        rope(a, a, &RopeTables { cos: b.value().clone(), sin: b.value().clone() }).map(|(q, _)| q),
        RopeTables::new(0..n, n, 1e4, device).and_then(|tables| rope(a, b, &tables)).map(|(_, k)| k),
        sdpa(a, b, b, SdpaOptions::default()),
        sdpa(a, a, b, SdpaOptions::default()),
        swiglu(a, b),
        swiglu_packed(a),
        glu(GluInput::Interleaved(a), GluOptions::GPT_OSS),
        glu_linear(GluInput::Separate(a, a), b, GluOptions::GEGLU),
        layer_norm(a, None, b, 1e-5),
        add_rms_norm(a, a, b, NormOptions::GEMMA).map(|(normed, _)| normed),
        gated_rms_norm(a, a, b, NormOptions::default()),
        rope_with(a, a, &RopeTables { cos: b.value().clone(), sin: b.value().clone() }, stated)
            .map(|(q, _)| q),
        RopeTables::new(0..2, 2, 1e4, device)
            .and_then(|tables| rms_norm_rope([a, a], [b, b], NormOptions::default(), &tables, stated))
            .map(|(_, k)| k),
        RopeTables { cos: a.value().clone(), sin: a.value().clone() }
            .merge_streams(Sections::Interleaved([n % 2, n / 2 % 2, n / 4]))
            .map(|tables| tables.cos.into()),
        grouped_matmul(
            a,
            b,
            Groups::Counts(&Tensor::from_slice(&[1, (n as i32).wrapping_sub(2)], &[2], device)?),
        ),
        route(a, RouteOptions::top(n)).map(|(weights, _)| weights),
        Dispatch::new(b.value(), n).and_then(|dispatch| permute_tokens(a, &dispatch)),
        Dispatch::new(&target, 1).and_then(|dispatch| unpermute_tokens(a, b, &dispatch)),
        l1_loss(a, b, Reduction::Mean),
        a.round_to_integers(b.dtype()).map(Var::from),
        embedding(a, b.value()),
        a.matmul(b),
        a.linear(b),
        a.add(b),
        a.mul(b),
        a.exp(),
        a.mean(),
        a.cast(b.dtype()),
        a.reshape(b.shape()),
        a.broadcast_to(b.shape()),
        a.permute(b.shape()),
        a.transpose(0, n),
        a.slice(n / 2, n % 2, n % 3, n),
        a.slice(0, n % 2, n % 3, n),
        a.narrow(0, n, n),
        a.linear_with(
            &Linear {
                adapter: Some(LowRank { a: b.clone(), b: b.clone(), scale: 1.0, parts: vec![n] }),
                ..Linear::from(b.clone())
            },
            None,
        ),
    ])
}
