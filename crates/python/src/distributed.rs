//! A `torch.distributed` process group, as the ranks that a vocabulary is split over.

use std::sync::{Arc, Weak};

use backfuse_elementwise::{cast, contiguous};
use backfuse_shard::{Collectives, Sharding};
use backfuse_tensor::{Context, DType, Result, Tensor};
use pyo3::{prelude::*, types::PyTuple};

use crate::{call::Call, memory::hand_over, place::Ledger};

struct Group {
    /// A `_distributed.Group`.
    inner: Py<PyAny>,
    rank: usize,
    size: usize,
    /// Forward's, which is gone by backward.
    ledger: Weak<Ledger>,
}

/// From the option `group`, which is a process group's name or `None`.
pub fn sharding(call: &Call<'_>, ledger: &Arc<Ledger>) -> PyResult<Option<Sharding>> {
    let Some(name) = call.option::<Option<String>>("group")? else { return Ok(None) };
    let inner = call.options.py().import("backfuse._distributed")?.call_method1("Group", (name,))?;
    let (rank, size) = (inner.getattr("rank")?.extract()?, inner.getattr("size")?.extract()?);
    let group = Group { inner: inner.unbind(), rank, size, ledger: Arc::downgrade(ledger) };
    Ok(Some(Sharding::vocabulary(Arc::new(group))))
}

impl Group {
    fn call(&self, method: &str, tensors: &[&Tensor]) -> Result<()> {
        self.ledger.upgrade().unwrap_or_default().raised.during(|py| {
            let tensors = tensors.iter().map(|tensor| hand_over(py, tensor)).collect::<PyResult<Vec<_>>>()?;
            self.inner.call_method1(py, method, PyTuple::new(py, tensors)?).map(drop)
        })
    }
}

impl Collectives for Group {
    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.size
    }

    fn all_gather(&self, ctx: &Context, own: &Tensor) -> Result<Tensor> {
        let all = ctx.empty(&[&[self.size], own.shape()].concat(), own.dtype())?;
        self.call("all_gather", &[&all, &contiguous(ctx, own)?]).map(|()| all)
    }

    fn all_reduce(&self, ctx: &Context, own: &Tensor) -> Result<Tensor> {
        let sums = cast(ctx, own, DType::F32)?;
        self.call("all_reduce", &[&sums]).map(|()| sums)
    }
}
