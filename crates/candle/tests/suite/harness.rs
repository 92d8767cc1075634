//! Devices, repeatable inputs, and the comparison with candle's own form in f64.

use std::sync::{LazyLock, Mutex, PoisonError};

use candle_core::{DType, Device, Result, Tensor, Var};

use crate::composed::relative_error;

/// One test at a time, since a card has one record of a bad index.
pub fn on_each_device(test: impl Fn(&Device) -> Result<()>) -> Result<()> {
    static DEVICES: LazyLock<Mutex<Vec<Device>>> = LazyLock::new(|| {
        let cards =
            [Device::new_cuda, Device::new_cuda_with_stream].into_iter().filter(|_| cfg!(feature = "cuda"));
        Mutex::new([Device::Cpu].into_iter().chain(cards.map(|open| open(0).expect("a card"))).collect())
    });
    for device in DEVICES.lock().unwrap_or_else(PoisonError::into_inner).iter() {
        test(device).and(backfuse_candle::synchronize(device))?;
    }
    Ok(())
}

/// f32 numbers from -2 to 2 that every float dtype holds exactly.
pub fn values(shape: &[usize], seed: u64, device: &Device) -> Result<Tensor> {
    let mut state = seed;
    let draw = |_| {
        state = state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (state >> 56) as f32 / 64.0 - 2.0
    };
    Tensor::from_vec((0..shape.iter().product()).map(draw).collect(), shape, device)
}

pub fn var(shape: &[usize], seed: u64, device: &Device) -> Result<Var> {
    Var::from_tensor(&values(shape, seed, device)?)
}

/// u32 below `limit`.
pub fn ids(shape: &[usize], limit: u32, device: &Device) -> Result<Tensor> {
    let len = shape.iter().product::<usize>() as u32;
    Tensor::from_vec((0..len).map(|at| (at * at + 3 * at + 1) % limit).collect(), shape, device)
}

/// A sum whose gradient is uneven.
pub fn weighed(out: &Tensor) -> Result<Tensor> {
    (out * values(out.dims(), 99, out.device())?.to_dtype(out.dtype())?)?.sum_all()
}

#[track_caller]
pub fn assert_close(got: &Tensor, expected: &Tensor) {
    let error = relative_error(got, expected).unwrap();
    assert!(error < 1e-5, "off by {error}:\n{got}\n{expected}");
}

#[track_caller]
pub fn assert_refused<T>(result: Result<T>, words: &str) {
    let error = result.err().unwrap_or_else(|| panic!("no error with {words:?}")).to_string();
    assert!(error.contains(words), "{error:?} lacks {words:?}");
}

/// How an input lies in its leaf.
#[derive(Clone, Copy, Debug)]
enum View {
    Whole,
    /// With the axes in reverse order.
    Reversed,
    /// With two axes swapped, as heads and tokens usually are.
    Swapped,
    /// With a margin on every side, so that it starts at an odd place and has gaps.
    Inset,
    /// Repeated along the first of three or more axes. Repeated classes would make gradients cancel.
    Broadcast,
}

impl View {
    fn leaf_shape(self, shape: &[usize]) -> Vec<usize> {
        let mut shape = shape.to_vec();
        match (self, shape.len()) {
            (View::Reversed, _) => shape.reverse(),
            (View::Swapped, rank @ 3..) => shape.swap(rank - 3, rank - 2),
            (View::Inset, _) => shape.iter_mut().for_each(|len| *len += 2),
            (View::Broadcast, 3..) => shape[0] = 1,
            _ => {}
        }
        shape
    }

    fn of(self, leaf: &Tensor, shape: &[usize]) -> Result<Tensor> {
        match (self, shape.len()) {
            (View::Reversed, rank) => leaf.permute(Vec::from_iter((0..rank).rev())),
            (View::Swapped, rank @ 3..) => leaf.transpose(rank - 3, rank - 2),
            (View::Inset, rank) => {
                (0..rank).try_fold(leaf.clone(), |view, axis| view.narrow(axis, 1, shape[axis]))
            }
            (View::Broadcast, 3..) => leaf.broadcast_as(shape),
            _ => Ok(leaf.clone()),
        }
    }
}

/// Checks the value and the gradients in each dtype: with each kind of view, and with each input alone tracked.
pub fn agrees(
    shapes: &[&[usize]],
    ours: impl Fn(&[Tensor]) -> Result<Tensor>,
    theirs: impl Fn(&[Tensor]) -> Result<Tensor>,
) -> Result<()> {
    let views =
        [View::Whole, View::Reversed, View::Swapped, View::Inset, View::Broadcast].map(|view| (view, None));
    let alone = (0..shapes.len()).map(|only| (View::Whole, Some(only)));
    let trials = Vec::from_iter(views.into_iter().chain(alone));
    on_each_device(|device| {
        for &(view, only) in &trials {
            let expected = evaluate(shapes, view, only, DType::F64, &Device::Cpu, &theirs)?;
            for (dtype, tolerance) in [(DType::F32, 2e-5), (DType::BF16, 3e-2), (DType::F16, 4e-3)] {
                let got = evaluate(shapes, view, only, dtype, device, &ours)?;
                for (index, pair) in got.iter().zip(&expected).enumerate() {
                    let context =
                        format!("result {index} on {device:?} in {dtype:?}, {view:?}, tracking {only:?}");
                    assert_eq!(pair.0.is_some(), pair.1.is_some(), "{context}");
                    let (Some(got), Some(expected)) = pair else { continue };
                    let error = relative_error(got, expected)?;
                    assert!(error < tolerance, "{context} is off by {error}");
                }
            }
        }
        Ok(())
    })
}

/// The value, and then the leaves' gradients.
fn evaluate(
    shapes: &[&[usize]],
    view: View,
    only: Option<usize>,
    dtype: DType,
    device: &Device,
    form: impl Fn(&[Tensor]) -> Result<Tensor>,
) -> Result<Vec<Option<Tensor>>> {
    let is_tracked = |index| only.is_none_or(|only| only == index);
    let start = |index: usize| values(&view.leaf_shape(shapes[index]), index as u64, device)?.to_dtype(dtype);
    let leaf = |index| {
        if is_tracked(index) { Ok(Var::from_tensor(&start(index)?)?.into_inner()) } else { start(index) }
    };
    let leaves = (0..shapes.len()).map(leaf).collect::<Result<Vec<_>>>()?;
    let inputs =
        leaves.iter().zip(shapes).map(|(leaf, shape)| view.of(leaf, shape)).collect::<Result<Vec<_>>>()?;
    let out = form(&inputs)?;
    let grads = weighed(&out)?.backward()?;
    let mut results = vec![Some(out)];
    for (index, leaf) in leaves.iter().enumerate() {
        assert_eq!(relative_error(leaf, &start(index)?)?, 0.0, "input {index} was written");
        results.push(grads.get(leaf).filter(|_| is_tracked(index)).cloned());
    }
    Ok(results)
}
