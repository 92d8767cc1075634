//! Helpers for tests with values worked out by hand.

use backfuse::{DType, Device, Element, Result, Tensor, Var, XentOptions, cross_entropy};
use backfuse_core::pool::Mode;
use backfuse_tests::{devices, is_stand_in};

/// Runs `test` on every device, with fresh buffers full of NaN and with sums that repeat.
pub fn on_every_device(test: impl Fn(On) -> Result<()>) {
    if Mode::current() == Mode::Reuse {
        Mode::Poison.select();
    }
    for device in devices().unwrap() {
        device
            .set_deterministic(true)
            .and_then(|()| test(On(device)))
            .unwrap_or_else(|error| panic!("on {device}: {error}"));
    }
}

/// Makes tensors on one device.
#[derive(Clone, Copy)]
pub struct On(pub Device);

impl On {
    /// Whether the host's processors do the work, so that a test should be small.
    pub fn is_slow(self) -> bool {
        self.0 == Device::Cpu || is_stand_in(self.0)
    }

    pub fn tensor<T: Element>(self, values: &[T], shape: &[usize]) -> Tensor {
        Tensor::from_slice(values, shape, self.0).unwrap()
    }

    pub fn ids(self, ids: &[i64]) -> Tensor {
        self.tensor(ids, &[ids.len()])
    }

    pub fn leaf(self, values: &[f32], shape: &[usize]) -> Var {
        self.leaf_as(DType::F32, values, shape)
    }

    pub fn leaf_as(self, dtype: DType, values: &[f32], shape: &[usize]) -> Var {
        Var::from(self.tensor(values, shape)).cast(dtype).and_then(Var::trainable).unwrap()
    }

    pub fn full(self, shape: &[usize], value: f32, dtype: DType) -> Var {
        Var::full(shape, value, dtype, self.0).unwrap()
    }

    pub fn randn(self, shape: &[usize], seed: u64, dtype: DType) -> Var {
        Var::randn(shape, 1.0, seed, dtype, self.0).unwrap()
    }

    /// Cross entropy with the default options.
    pub fn loss(self, logits: &Var, targets: &[i64]) -> Result<Var> {
        cross_entropy(logits, &self.ids(targets), XentOptions::default())
    }
}

pub fn grad(leaf: &Var) -> Tensor {
    leaf.grad().expect("a gradient")
}

/// To the six digits that expected values are written with.
#[track_caller]
pub fn assert_close(got: &Tensor, expected: &[f32]) {
    assert_within(got, expected, |value| 2e-6 * value.abs().max(1.0));
}

#[track_caller]
pub fn assert_within(got: &Tensor, expected: &[f32], allowed: impl Fn(f32) -> f32) {
    let values = got.to_f32_vec().unwrap();
    let close = values.len() == expected.len()
        && values.iter().zip(expected).all(|(got, &value)| (got - value).abs() <= allowed(value));
    assert!(
        close,
        "{got:?} is {:?}, expected {:?}",
        &values[..values.len().min(20)],
        &expected[..expected.len().min(20)]
    );
}

#[track_caller]
pub fn assert_all(got: &Tensor, expected: f32) {
    assert_within(got, &vec![expected; got.numel()], |_| 0.0);
}

#[track_caller]
pub fn assert_same_bits(got: &Tensor, expected: &Tensor) {
    assert!(
        got.shape() == expected.shape() && got.to_bytes().unwrap() == expected.to_bytes().unwrap(),
        "{got:?} differs from {expected:?}"
    );
}
