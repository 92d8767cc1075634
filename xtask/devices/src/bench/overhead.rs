//! What autograd costs for each op, on tensors too small for arithmetic to matter.

use anyhow::Result;
use backfuse::{Context, DType, Device, Var};

use super::{
    job::Job,
    peers::Peers,
    report::Row,
    timing::{Timer, interleave},
};

/// With this many, milliseconds for the chain read as microseconds for one op.
const OPS: usize = 1000;
const ELEMENTS: usize = 4;

/// A chain of `y = y * a + b` with `a` and `b` trainable: forward, backward and drop.
pub fn measure(peers: Option<&mut Peers>) -> Result<Row> {
    let leaf = |value| Var::full(&[ELEMENTS], value, DType::F32, Device::Cpu)?.trainable();
    let (a, b) = (leaf(0.999)?, leaf(0.001)?);
    let step = || {
        (0..OPS / 2).try_fold(a.clone(), |y, _| y.mul(&a)?.add(&b))?.sum()?.backward()?;
        a.zero_grad().and(b.zero_grad())
    };
    let row = Row::new(Job::new("autograd", &[OPS, ELEMENTS], DType::F32, Default::default()), 0, 0);
    interleave(row, Timer::new(Context::current(Device::Cpu)?, step)?, peers.map(|peers| (peers, 1)))
}
