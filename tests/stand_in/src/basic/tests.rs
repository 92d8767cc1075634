//! The traps and refusals that the back end must cope with.

use std::collections::HashSet;

use super::binary::*;
use super::fill::*;
use super::index::*;
use super::reduce::*;
use super::sort::*;
use crate::error::{BAD_ARGUMENT, DEVICE_FAULT};
use crate::op::DType::*;
use crate::op::Scalar::{Float, Int};
use crate::runtime::device::aclrtCtxSetSysParamOpt;
use crate::testing::{Rig, ok, run};

#[test]
fn a_wide_output_gains_no_precision() {
    let rig = Rig::new();
    let (one, out) = (rig.scalar(Int(1)), rig.empty(F32, &[1]));
    let (x, y) = (rig.tensor(BF16, &[1], &[256]), rig.tensor(BF16, &[], &[1]));
    run!(rig, aclnnAdd(x, y, one, out)).unwrap();
    assert_eq!(rig.read::<f32>(out), [256.0]);
    run!(rig, aclnnAdds(rig.tensor(BF16, &[1], &[-256]), rig.scalar(Float(257.0)), one, out)).unwrap();
    assert_eq!(rig.read::<f32>(out), [0.0]);
    run!(rig, aclnnMuls(rig.tensor(F16, &[1], &[3]), rig.scalar(Float(2049.0)), out)).unwrap();
    assert_eq!(rig.read::<f32>(out), [6144.0]);
    run!(rig, aclnnDiv(rig.tensor(I32, &[1], &[7]), rig.tensor(I32, &[1], &[2]), out)).unwrap();
    assert_eq!(rig.read::<f32>(out), [3.0]);
}

#[test]
fn refuses_what_the_vendor_refuses() {
    let rig = Rig::new();
    let [longs, shorts, floats, brains, mask] =
        [I64, I16, F32, BF16, Bool].map(|dtype| rig.empty(dtype, &[1]));
    let [zero, one, two] = [0, 1, 2].map(|value| rig.scalar(Int(value)));
    let outcomes = [
        run!(rig, aclnnAdd(longs, longs, rig.scalar(Float(1.0)), longs)),
        run!(rig, aclnnInplaceMul(longs, floats)),
        run!(rig, aclnnInplaceAdd(floats, rig.empty(F32, &[2]), one)),
        run!(rig, aclnnInplaceMaskedFillScalar(shorts, mask, one)),
        run!(rig, aclnnArange(zero, two, one, longs)),
        run!(rig, aclnnReduceSum(floats, rig.ints(&[0, -1]), true, F32 as i32, floats)),
        run!(rig, aclnnAmax(rig.empty(F32, &[0]), rig.ints(&[0]), true, floats)),
        run!(rig, aclnnSort(brains, true, 0, false, brains, longs)),
        run!(rig, aclnnGather(floats, 0, longs, floats)),
        run!(rig, aclnnIndexSelect(floats, 0, shorts, rig.empty(F32, &[1]))),
    ];
    assert_eq!(outcomes.map(|outcome| outcome.err().map(|error| error.status)), [Some(BAD_ARGUMENT); 10]);
}

#[test]
fn sums_cover_any_axes_and_no_dims_means_all() {
    let rig = Rig::new();
    let (x, middle, all) = (rig.empty(I64, &[780]), rig.empty(I64, &[130]), rig.empty(I64, &[]));
    run!(rig, aclnnArange(rig.scalar(Int(0)), rig.scalar(Int(780)), rig.scalar(Int(1)), x)).unwrap();
    let x = rig.tensor(I64, &[2, 130, 3], &rig.read::<i64>(x));
    run!(rig, aclnnReduceSum(x, rig.ints(&[0, 2]), false, I64 as i32, middle)).unwrap();
    assert_eq!(rig.read::<i64>(middle), (0..130).map(|i| 1176 + 18 * i).collect::<Vec<_>>());
    run!(rig, aclnnReduceSum(x, rig.ints(&[]), false, I64 as i32, all)).unwrap();
    assert_eq!(rig.read::<i64>(all), [780 * 779 / 2]);
    let totals = rig.empty(I64, &[2, 3]);
    run!(rig, aclnnReduceSum(x, rig.ints(&[1]), false, I64 as i32, totals)).unwrap();
    run!(rig, aclnnCumsum(x, 1, I64 as i32, x)).unwrap();
    assert_eq!(rig.read::<i64>(x)[777..], rig.read::<i64>(totals)[3..]);
}

#[test]
fn only_a_stable_sort_keeps_ties_in_order() {
    let rig = Rig::new();
    let x = rig.tensor(F32, &[4, 1], &[-1, 5, -1, -2]);
    let (values, indices) = (rig.empty(F32, &[4, 1]), rig.empty(I64, &[4, 1]));
    for (stable, expected) in [(true, [1, 0, 2, 3]), (false, [1, 2, 0, 3])] {
        run!(rig, aclnnSort(x, stable, 0, true, values, indices)).unwrap();
        assert_eq!(
            (rig.read::<i64>(values), rig.read::<i64>(indices)),
            (vec![5, -1, -1, -2], expected.into())
        );
    }
}

#[test]
fn an_index_may_be_smaller_than_what_it_indexes() {
    let rig = Rig::new();
    let (x, out) = (rig.tensor(I16, &[2, 3], &[1, 2, 3, 4, 5, 6]), rig.empty(I16, &[1, 2]));
    let index = rig.tensor(I32, &[1, 2], &[1, 0]);
    run!(rig, aclnnGather(x, 0, index, out)).unwrap();
    assert_eq!(rig.read::<i64>(out), [4, 2]);
    run!(rig, aclnnInplaceScatter(x, 0, index, rig.tensor(I16, &[2, 2], &[7, 8, 9, 9]), 0)).unwrap();
    assert_eq!(rig.read::<i64>(x), [1, 8, 3, 7, 5, 6]);
}

#[test]
fn an_index_out_of_range_is_a_fault() {
    for bad in [-1, 2] {
        let rig = Rig::new();
        let (x, index) = (rig.tensor(F32, &[2], &[1, 2]), rig.tensor(I64, &[1], &[bad]));
        let error = run!(rig, aclnnIndexSelect(x, 0, index, rig.empty(F32, &[1]))).unwrap_err();
        assert_eq!(error.status, DEVICE_FAULT);
    }
}

#[test]
fn duplicates_land_in_a_fixed_order_only_on_request() {
    let rig = Rig::new();
    let (index, one) = (rig.tensor(I64, &[3], &[0; 3]), rig.scalar(Int(1)));
    let source = rig.tensor(F32, &[3], &[1e8, 1.0, -1e8]);
    for (deterministic, expected) in [(0, [2, 3]), (1, [1, 1])] {
        ok(aclrtCtxSetSysParamOpt(0, deterministic));
        let (mut sums, mut winners) = (HashSet::new(), HashSet::new());
        for _ in 0..64 {
            let (target, out) = (rig.tensor(F32, &[1], &[0]), rig.empty(F32, &[1]));
            run!(rig, aclnnIndexAdd(target, 0, index, source, one, out)).unwrap();
            assert_eq!(rig.read::<f32>(target), rig.read::<f32>(out), "IndexAdd works in place");
            sums.insert(rig.read::<i64>(out));
            run!(rig, aclnnInplaceIndexCopy(target, 0, index, source)).unwrap();
            winners.insert(rig.read::<i64>(target));
        }
        assert_eq!([sums.len(), winners.len()], expected);
    }
}
