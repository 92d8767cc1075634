//! The traps, which a back end that avoids them would never show to be working.

use std::collections::HashSet;

use super::attention::{aclnnFlashAttentionScore, aclnnFlashAttentionScoreGrad};
use super::cross_entropy::{aclnnCrossEntropyLoss, aclnnCrossEntropyLossGrad};
use super::grouped_matmul::aclnnGroupedMatmulV4;
use super::layer_norm::aclnnLayerNormBackward;
use super::matmul::{aclnnAddmm, aclnnMatmul};
use super::rms_norm::{aclnnRmsNorm, aclnnRmsNormGrad};
use super::rope::aclnnRotaryPositionEmbedding;
use crate::error::{BAD_ARGUMENT, DEVICE_FAULT, NULL_ARGUMENT, Result};
use crate::handle::Handle;
use crate::op::DType::{self, *};
use crate::op::Scalar;
use crate::op::descriptor::{aclCreateBoolArray, aclDestroyBoolArray};
use crate::runtime::device::aclrtCtxSetSysParamOpt;
use crate::testing::{Rig, ok, run};

const NULL: usize = 0;
const ALL_TOKENS: i64 = i32::MAX as i64;

fn noise(rig: &Rig, dtype: DType, shape: &[i64]) -> Handle {
    let values: Vec<f32> = (1..=shape.iter().product()).map(|i: i64| ((i * i) as f32).sin()).collect();
    rig.tensor(dtype, shape, &values)
}

fn status<T>(result: Result<T>) -> i32 {
    result.map_or_else(|error| error.status, |_| 0)
}

fn written(rig: &Rig, tensor: Handle) -> Vec<bool> {
    rig.read::<f32>(tensor).iter().map(|value| !value.is_nan()).collect()
}

#[track_caller]
fn assert_repeats_only_if_deterministic(rig: &Rig, compute: impl Fn() -> Handle) {
    let outcomes = || {
        let bits = |_| rig.read::<f32>(compute()).into_iter().map(f32::to_bits).collect::<Vec<_>>();
        (0..4).map(bits).collect::<HashSet<_>>().len()
    };
    assert!(outcomes() > 1);
    ok(aclrtCtxSetSysParamOpt(0, 1));
    assert_eq!(outcomes(), 1);
}

#[test]
fn cross_entropy_lacks_z_loss_smoothed_gradients_and_negative_labels() {
    let rig = Rig::new();
    let (logits, none) = (rig.tensor(F32, &[1, 2], &[3.0, 3.0]), c"none".as_ptr() as usize);
    let ([loss, z_loss, lse], log_prob) = ([(); 3].map(|()| rig.empty(F32, &[1])), rig.empty(F32, &[1, 2]));
    let [valid, ignored] = [1, -100].map(|label| rig.tensor(I64, &[1], &[label]));
    let forward = |label| {
        run!(
            rig,
            aclnnCrossEntropyLoss(
                logits, label, NULL, none, -100, 0.0, 0.5, true, loss, log_prob, z_loss, lse
            )
        )
    };
    forward(valid).unwrap();
    assert!((rig.read::<f32>(loss)[0] - 2f32.ln()).abs() < 1e-6);
    assert_eq!(written(&rig, z_loss), [false]);
    let smoothed = run!(
        rig,
        aclnnCrossEntropyLossGrad(loss, log_prob, valid, NULL, NULL, NULL, none, -100, 0.1, 0.0, logits)
    );
    assert_eq!(status(smoothed), BAD_ARGUMENT);
    assert_eq!(status(forward(ignored)), DEVICE_FAULT);
}

#[test]
fn rms_norm_does_not_round_before_gamma() {
    let rig = Rig::new();
    let (x, gamma, y, rstd) = (
        noise(&rig, BF16, &[1, 64]),
        noise(&rig, BF16, &[64]),
        rig.empty(BF16, &[1, 64]),
        rig.empty(F32, &[1, 1]),
    );
    run!(rig, aclnnRmsNorm(x, gamma, 0.0, y, rstd)).unwrap();
    let (factor, gamma) = (rig.read::<f32>(rstd)[0], rig.read::<f32>(gamma));
    let once = rig.read::<f32>(x).into_iter().zip(gamma).map(|(x, gamma)| BF16.round(x * factor * gamma));
    assert_eq!(rig.read::<f32>(y), once.collect::<Vec<_>>());
}

#[test]
fn dgamma_is_f32_and_summed_in_any_order() {
    let rig = Rig::new();
    let (x, rstd, gamma) = (noise(&rig, BF16, &[9, 32]), noise(&rig, F32, &[9, 1]), noise(&rig, BF16, &[32]));
    let gradient = |dtype| {
        let (dx, dgamma) = (rig.empty(BF16, &[9, 32]), rig.empty(dtype, &[32]));
        run!(rig, aclnnRmsNormGrad(x, x, rstd, gamma, dx, dgamma)).map(|()| dgamma)
    };
    assert_eq!(status(gradient(BF16)), BAD_ARGUMENT);
    assert_repeats_only_if_deterministic(&rig, || gradient(F32).unwrap());
}

#[test]
fn layer_norm_writes_exactly_the_gradients_in_its_mask() {
    let rig = Rig::new();
    let (x, statistic, shape) = (noise(&rig, F32, &[1, 2]), noise(&rig, F32, &[1, 1]), rig.ints(&[2]));
    let (dx, dbias) = (rig.empty(F32, &[1, 2]), rig.empty(F32, &[2]));
    let gradients = |mask: [bool; 3]| {
        // SAFETY: the length is the array's.
        let mask = rig.own(aclDestroyBoolArray, unsafe { aclCreateBoolArray(mask.as_ptr(), 3) });
        run!(
            rig,
            aclnnLayerNormBackward(x, x, shape, statistic, statistic, NULL, NULL, mask, dx, NULL, dbias)
        )
    };
    assert_eq!(status(gradients([true; 3])), NULL_ARGUMENT);
    gradients([false, false, true]).unwrap();
    assert_eq!([written(&rig, dx), written(&rig, dbias)], [[false; 2], [true; 2]]);
}

#[test]
fn rope_lacks_some_broadcasts() {
    let rig = Rig::new();
    for (shape, table, mode, expected) in [
        ([2, 3, 9, 16], [1, 3, 1, 16], 0, 0),
        ([2, 3, 9, 16], [2, 3, 1, 16], 0, 0),
        ([2, 3, 9, 16], [2, 3, 1, 16], 1, BAD_ARGUMENT),
        ([2, 3, 9, 16], [1, 1, 1, 16], 0, BAD_ARGUMENT),
        ([2, 8, 2, 16], [1, 1, 2, 16], 0, 0),
        ([2, 9, 2, 16], [1, 1, 2, 16], 0, BAD_ARGUMENT),
    ] {
        let (x, angles, out) = (noise(&rig, F32, &shape), noise(&rig, F32, &table), rig.empty(F32, &shape));
        let result = run!(rig, aclnnRotaryPositionEmbedding(x, angles, angles, mode, out));
        assert_eq!(status(result), expected, "{shape:?} with {table:?} in mode {mode}");
    }
}

/// Self-attention of `x`, which is `[1, length, 1, size]`. Returns the output and both statistics.
fn attend(rig: &Rig, x: Handle, [length, size]: [i64; 2], mask: Handle, mode: i64) -> Result<[Handle; 3]> {
    let (y, [max, sum]) =
        (rig.empty(F32, &[1, length, 1, size]), [(); 2].map(|()| rig.empty(F32, &[1, 1, length, 8])));
    let layout = c"BSND".as_ptr() as usize;
    #[rustfmt::skip]
    let result = run!(rig, aclnnFlashAttentionScore(
        x, x, x, NULL, NULL, NULL, mask, NULL, 0.0, 1.0, ALL_TOKENS, ALL_TOKENS, 1, layout,
        0, mode, max, sum, NULL, y,
    ));
    result.map(|()| [y, max, sum])
}

#[test]
fn attention_is_causal_only_with_the_triangle() {
    let rig = Rig::new();
    let x = rig.tensor(F32, &[1, 2, 1, 1], &[2.0, 4.0]);
    let output = |mask, mode| attend(&rig, x, [2, 1], mask, mode).map(|[y, ..]| rig.read::<f32>(y));
    let mut triangle: Vec<bool> = (0..2048 * 2048).map(|index| index % 2048 > index / 2048).collect();
    assert_eq!(output(NULL, 2).unwrap(), [3.0, 3.0]);
    assert_eq!(output(rig.tensor(Bool, &[2048, 2048], &triangle), 2).unwrap(), [2.0, 3.0]);
    let first_query_blind = rig.tensor(Bool, &[2, 2], &[1, 1, 1, 0]);
    assert_eq!(output(first_query_blind, 0).unwrap(), [3.0, 4.0]);
    assert_eq!(status(output(first_query_blind, 2)), BAD_ARGUMENT);
    triangle[2048 * 2048 - 1] = true;
    assert_eq!(status(output(rig.tensor(Bool, &[2048, 2048], &triangle), 2)), DEVICE_FAULT);
}

#[test]
fn attention_gradients_are_summed_in_any_order() {
    let rig = Rig::new();
    let (x, layout) = (noise(&rig, F32, &[1, 9, 1, 8]), c"BSND".as_ptr() as usize);
    let [y, max, sum] = attend(&rig, x, [9, 8], NULL, 0).unwrap();
    assert_repeats_only_if_deterministic(&rig, || {
        let [dq, dk, dv] = [(); 3].map(|()| rig.empty(F32, &[1, 9, 1, 8]));
        #[rustfmt::skip]
        let result = run!(rig, aclnnFlashAttentionScoreGrad(
            x, x, x, x, NULL, NULL, NULL, NULL, max, sum, NULL, y, NULL, 0.0, 1.0, ALL_TOKENS, ALL_TOKENS,
            1, layout, 0, 0, dq, dk, dv, NULL,
        ));
        result.map(|()| dv).unwrap()
    });
}

#[test]
fn products_are_rounded_after_a_bias_and_before_anything_else() {
    let rig = Rig::new();
    let (a, b) = (rig.tensor(BF16, &[1, 2], &[256, 1]), rig.tensor(BF16, &[2, 1], &[1, 1]));
    let (out, one) = (rig.empty(F32, &[1, 1]), rig.scalar(Scalar::Int(1)));
    run!(rig, aclnnMatmul(a, b, out, 0)).unwrap();
    assert_eq!(rig.read::<f32>(out), [256.0]);
    for (shape, expected) in [(&[1][..], 258.0), (&[1, 1], 257.0)] {
        let addend = rig.tensor(BF16, shape, &[1]);
        run!(rig, aclnnAddmm(addend, a, b, one, one, out, 0)).unwrap();
        assert_eq!(rig.read::<f32>(out), [expected]);
    }
}

#[test]
fn grouped_products_write_only_their_groups() {
    let rig = Rig::new();
    let multiply = |x, weight: &[i64], ends: [i64; 2], group_type, out: &[i64]| {
        let (ends, result) = (rig.tensor(I64, &[2], &ends), rig.empty(F32, out));
        let [x, weight, out] = [x, noise(&rig, F32, weight), result].map(|tensor| rig.list(&[tensor]));
        #[rustfmt::skip]
        let outcome = run!(rig, aclnnGroupedMatmulV4(
            x, weight, NULL, NULL, NULL, NULL, NULL, NULL, ends, NULL, NULL, NULL,
            3, group_type, 0, 0, out, NULL, NULL,
        ));
        outcome.map(|()| written(&rig, result))
    };
    let forward = |ends| multiply(noise(&rig, F32, &[3, 2]), &[2, 2, 1], ends, 0, &[3, 1]);
    let weight_gradient = |strides: [i64; 2]| {
        let x = rig.strided(F32, &[1, 3], &strides);
        rig.write(x, &[1, 2, 3]);
        multiply(x, &[3, 1], [0, 3], 2, &[2, 1, 1])
    };
    assert_eq!(forward([1, 2]).unwrap(), [true, true, false]);
    assert_eq!(weight_gradient([1, 1]).unwrap(), [false, true]);
    assert_eq!(status(weight_gradient([3, 1])), BAD_ARGUMENT);
    assert_eq!(status(forward([2, 1])), DEVICE_FAULT);
}
