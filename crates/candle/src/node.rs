//! Putting a finished result into candle's graph.

use candle_core::{CpuStorage, CudaStorage, CustomOp3, Error, Layout, Result, Shape, Storage, Tensor};
use parking_lot::Mutex;

/// The gradients of a node's parents, from its result and the gradient of that.
pub type Backward = Box<dyn Fn(&Tensor, &Tensor) -> Result<[Option<Tensor>; 3]> + Send + Sync>;

/// A contiguous tensor over `storage`, which depends on one to three `parents`.
pub fn attach(
    op: &'static str,
    storage: Storage,
    shape: &[usize],
    parents: &[&Tensor],
    backward: Backward,
) -> Result<Tensor> {
    let node = Node { op, storage: Mutex::new(Some(storage)), shape: shape.into(), backward };
    let absent = &parents[0].detach();
    let [second, third] = [1, 2].map(|index| parents.get(index).copied().unwrap_or(absent));
    parents[0].apply_op3(second, third, node)
}

/// A custom op is the only way into the graph, but its forward sees at most three inputs and gives one result.
/// So the work is done before, and forward only hands the result over.
struct Node {
    op: &'static str,
    storage: Mutex<Option<Storage>>,
    shape: Shape,
    backward: Backward,
}

impl CustomOp3 for Node {
    fn name(&self) -> &'static str {
        self.op
    }

    fn cpu_fwd(
        &self,
        _: &CpuStorage,
        _: &Layout,
        _: &CpuStorage,
        _: &Layout,
        _: &CpuStorage,
        _: &Layout,
    ) -> Result<(CpuStorage, Shape)> {
        match self.storage.lock().take() {
            Some(Storage::Cpu(storage)) => Ok((storage, self.shape.clone())),
            _ => Err(Error::msg(format_args!("{}: no result on the CPU", self.op))),
        }
    }

    fn cuda_fwd(
        &self,
        _: &CudaStorage,
        _: &Layout,
        _: &CudaStorage,
        _: &Layout,
        _: &CudaStorage,
        _: &Layout,
    ) -> Result<(CudaStorage, Shape)> {
        match self.storage.lock().take() {
            Some(Storage::Cuda(storage)) => Ok((storage, self.shape.clone())),
            _ => Err(Error::msg(format_args!("{}: no result on the card", self.op))),
        }
    }

    fn bwd(
        &self,
        first: &Tensor,
        second: &Tensor,
        third: &Tensor,
        result: &Tensor,
        upstream: &Tensor,
    ) -> Result<(Option<Tensor>, Option<Tensor>, Option<Tensor>)> {
        let mut grads = (self.backward)(result, upstream)?;
        // candle would spend a buffer and a pass on any gradient that it is given.
        let mut wanted = |index: usize, parent: &Tensor| grads[index].take().filter(|_| parent.track_op());
        Ok((wanted(0, first), wanted(1, second), wanted(2, third)))
    }
}
