//! Each op's value and gradients, against candle's own trainable form.

use backfuse_candle::{self as fused, Chunking, GluInput, GluOptions, Masking, Reduction, XentOptions};
use candle_core::{D, DType, Result, Tensor};
use candle_nn::{loss, ops, rotary_emb};

use crate::{
    composed,
    harness::{agrees, ids, values},
};

/// A constant in the dtype and on the device of `model`.
fn constant(shape: &[usize], seed: u64, model: &Tensor) -> Result<Tensor> {
    values(shape, seed, model.device())?.to_dtype(model.dtype())
}

#[test]
fn cross_entropy() -> Result<()> {
    for index in [DType::U32, DType::I64] {
        agrees(
            &[&[9, 131]],
            |x| fused::cross_entropy(&x[0], &ids(&[9], 131, x[0].device())?.to_dtype(index)?),
            |x| loss::cross_entropy(&x[0], &ids(&[9], 131, x[0].device())?),
        )?;
    }
    Ok(())
}

#[test]
fn cross_entropy_for_each_token_with_class_weights() -> Result<()> {
    let weights = |x: &Tensor| constant(&[40], 7, x)?.abs();
    agrees(
        &[&[2, 3, 40]],
        |x| {
            let weight = Some(fused::option_tensor(&weights(&x[0])?)?);
            let options = XentOptions { reduction: Reduction::None, weight, ..XentOptions::default() };
            fused::cross_entropy_with(&x[0], &ids(&[2, 3], 40, x[0].device())?, options)
        },
        |x| {
            let weighted = ops::log_softmax(&x[0], 2)?.broadcast_mul(&weights(&x[0])?)?.contiguous()?;
            weighted.gather(&ids(&[2, 3, 1], 40, x[0].device())?, 2)?.squeeze(2)?.neg()
        },
    )
}

#[test]
fn cross_entropy_along_another_axis_never_overwrites_the_logits() -> Result<()> {
    let options = XentOptions { axis: 0, overwrite_logits: true, in_place: true, ..XentOptions::default() };
    agrees(
        &[&[40, 6]],
        |x| fused::cross_entropy_with(&x[0], &ids(&[6], 40, x[0].device())?, options.clone()),
        |x| loss::cross_entropy(&x[0].t()?.contiguous()?, &ids(&[6], 40, x[0].device())?),
    )
}

#[test]
fn linear_cross_entropy() -> Result<()> {
    let target = |x: &[Tensor]| ids(&[9], 70, x[0].device());
    let logits = |x: &[Tensor]| x[0].contiguous()?.matmul(&x[1].contiguous()?.t()?);
    agrees(
        &[&[9, 8], &[70, 8]],
        |x| fused::linear_cross_entropy(&x[0], &x[1], &target(x)?),
        |x| loss::cross_entropy(&logits(x)?, &target(x)?),
    )?;
    let chunking = Chunking { most_tokens: Some(4), ..Chunking::default() };
    agrees(
        &[&[9, 8], &[70, 8], &[70]],
        |x| {
            fused::linear_cross_entropy_with(
                &x[0],
                &x[1],
                Some(&x[2]),
                &target(x)?,
                Default::default(),
                chunking,
            )
        },
        |x| loss::cross_entropy(&logits(x)?.broadcast_add(&x[2])?, &target(x)?),
    )
}

#[test]
fn norms() -> Result<()> {
    let (rows, row): (&[usize], &[usize]) = (&[2, 5, 72], &[72]);
    agrees(
        &[rows, row],
        |x| fused::rms_norm(&x[0], &x[1], 1e-5),
        |x| ops::rms_norm_slow(&x[0], &x[1], 1e-5),
    )?;
    agrees(
        &[rows, row, row],
        |x| fused::layer_norm(&x[0], &x[1], &x[2], 1e-5),
        |x| ops::layer_norm_slow(&x[0], &x[1], &x[2], 1e-5),
    )
}

#[test]
fn add_rms_norm_through_either_result_or_both() -> Result<()> {
    type Use = fn((Tensor, Tensor)) -> Result<Tensor>;
    let uses: [Use; 2] = [|(normed, _)| Ok(normed), |(normed, summed)| Tensor::stack(&[normed, summed], 0)];
    for using in uses {
        agrees(
            &[&[7, 72], &[7, 72], &[72]],
            |x| using(fused::add_rms_norm(&x[0], &x[1], &x[2], 1e-5)?),
            |x| (&x[0] + &x[1]).and_then(|sum| using((ops::rms_norm_slow(&sum, &x[2], 1e-5)?, sum))),
        )?;
    }
    agrees(
        &[&[7, 72], &[7, 72]],
        |x| Ok(fused::add_rms_norm(&x[0], &x[1], &constant(&[72], 7, &x[0])?, 1e-5)?.1),
        |x| &x[0] + &x[1],
    )
}

#[test]
fn rope_with_tables_longer_than_the_sequence() -> Result<()> {
    type Rope = fn(&Tensor, &Tensor, &Tensor) -> Result<Tensor>;
    let in_place: Rope = |x, cos, sin| {
        fused::rope_with(x, cos, sin, fused::RopeOptions { in_place: true, ..Default::default() })
    };
    let pairs: [(Rope, Rope); 4] = [
        (fused::rope, rotary_emb::rope_slow),
        (in_place, rotary_emb::rope_slow),
        (fused::rope_i, rotary_emb::rope_i_slow),
        (fused::rope_thd, |x, cos, sin| {
            rotary_emb::rope_slow(&x.transpose(1, 2)?, cos, sin)?.transpose(1, 2)
        }),
    ];
    let turn = |rope: Rope, x: &Tensor| rope(x, &constant(&[11, 8], 7, x)?, &constant(&[11, 8], 8, x)?);
    pairs.into_iter().try_for_each(|(ours, theirs)| {
        agrees(&[&[2, 3, 5, 16]], |x| turn(ours, &x[0]), |x| turn(theirs, &x[0]))
    })
}

#[test]
fn gated_activations() -> Result<()> {
    let pair: [&[usize]; 2] = [&[3, 5, 37]; 2];
    agrees(&[&[3, 5, 48]], |x| fused::swiglu(&x[0]), |x| ops::swiglu(&x[0]))?;
    agrees(&pair, |x| fused::silu_mul(&x[0], &x[1]), |x| x[0].silu()? * &x[1])?;
    agrees(
        &pair,
        |x| fused::swiglu_with(GluInput::Separate(&x[0], &x[1]), GluOptions::GEGLU),
        |x| x[0].gelu()? * &x[1],
    )
}

#[test]
fn causal_attention_with_grouped_queries_and_more_keys() -> Result<()> {
    agrees(
        &[&[2, 4, 9, 64], &[2, 2, 13, 64], &[2, 2, 13, 64]],
        |x| fused::sdpa(&x[0], &x[1], &x[2], None, true, 0.1, 1.0),
        |x| composed::sdpa(x, Some(&composed::causal_mask(9, 13, x[0].device())?), 0.1, None),
    )
}

#[test]
fn attention_with_a_mask_a_cap_and_narrower_values() -> Result<()> {
    let mask = |x: &[Tensor]| constant(&[2, 1, 9, 13], 7, &x[0]);
    agrees(
        &[&[2, 2, 9, 24], &[2, 2, 13, 24], &[2, 2, 13, 16]],
        |x| fused::sdpa(&x[0], &x[1], &x[2], Some(&mask(x)?), false, 0.2, 3.0),
        |x| composed::sdpa(x, Some(&mask(x)?), 0.2, Some(3.0)),
    )
}

#[test]
fn attention_over_packed_sequences() -> Result<()> {
    let one = |x: &[Tensor], start, len| {
        let parts = x.iter().map(|input| input.narrow(2, start, len)).collect::<Result<Vec<_>>>()?;
        composed::sdpa(&parts, None, 0.125, None)
    };
    agrees(
        &[&[1, 2, 12, 64][..]; 3],
        |x| {
            let sequences = fused::sequences(&[0, 5, 12], x[0].device())?;
            let masking = Masking { sequences: Some(&sequences), ..Masking::default() };
            fused::sdpa_with(&x[0], &x[1], &x[2], masking, Default::default())
        },
        |x| Tensor::cat(&[one(x, 0, 5)?, one(x, 5, 7)?], 2),
    )
}

#[test]
fn embedding_with_repeated_and_strided_ids() -> Result<()> {
    let ids = |x: &[Tensor]| ids(&[6, 4], 11, x[0].device())?.t();
    agrees(
        &[&[11, 24]],
        |x| fused::embedding(&x[0], &ids(x)?),
        |x| x[0].contiguous()?.embedding(&ids(x)?.flatten_all()?)?.reshape((4, 6, 24)),
    )
}

#[test]
fn one_tensor_passed_for_several_inputs() -> Result<()> {
    agrees(&[&[5, 37]], |x| fused::silu_mul(&x[0], &x[0]), |x| x[0].silu()? * &x[0])?;
    agrees(
        &[&[2, 2, 9, 64]],
        |x| fused::sdpa(&x[0], &x[0], &x[0], None, false, 0.02, 1.0),
        |x| composed::sdpa(&[0; 3].map(|_| x[0].clone()), None, 0.02, None),
    )?;
    let ids = |x: &[Tensor]| ids(&[9], 70, x[0].device());
    agrees(
        &[&[70, 8]],
        |x| {
            fused::linear_cross_entropy(
                &fused::embedding(&x[0], &ids(x)?)?,
                &x[0],
                &ids(x)?.roll(1, D::Minus1)?,
            )
        },
        |x| {
            let table = x[0].contiguous()?;
            loss::cross_entropy(
                &table.embedding(&ids(x)?)?.matmul(&table.t()?)?,
                &ids(x)?.roll(1, D::Minus1)?,
            )
        },
    )
}
