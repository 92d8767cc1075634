//! Nodes and edges. Edges point from an op to its inputs only, and ops save plain tensors, so there are no cycles.

use std::{
    cell::RefCell,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use backfuse_tensor::{Context, DType, Device, Dims, Result, Tensor};
use parking_lot::Mutex;
use smallvec::SmallVec;

use crate::leaf::Leaf;

static CREATED: AtomicU64 = AtomicU64::new(0);
static DROPPED: AtomicU64 = AtomicU64::new(0);

/// The number of graph nodes alive in this process, leaves included.
pub fn live_nodes() -> u64 {
    let dropped = DROPPED.load(Relaxed);
    CREATED.load(Relaxed).saturating_sub(dropped)
}

/// Adds a gradient into the float tensor that it is given.
pub type AddInto = Box<dyn FnOnce(&Context, &Tensor) -> Result<()>>;

/// What backward gives for one input.
pub enum Gradient {
    /// Of the input's shape, dtype and device.
    Dense(Tensor),
    /// Added straight into the input's accumulator, for a gradient that is mostly zeros. The accumulator has
    /// the input's shape, but may be an f32 main gradient.
    AddInto(AddInto),
    /// Exactly zero.
    Zero,
}

impl From<Tensor> for Gradient {
    fn from(tensor: Tensor) -> Gradient {
        Gradient::Dense(tensor)
    }
}

/// An op's backward, with what forward saved.
pub trait Backward: Send + Sync {
    fn check(&self, op: &'static str) -> Result<()>;

    /// Takes a gradient for each output that was used, and gives `emit` one for each input, in order.
    fn run(
        &self,
        ctx: &Context,
        upstream: &[Option<Tensor>],
        emit: &mut dyn FnMut(Option<Gradient>),
    ) -> Result<()>;
}

/// What a gradient must look like.
pub struct Form {
    pub shape: Dims,
    pub dtype: DType,
    pub device: Device,
}

impl Form {
    #[inline]
    pub fn of(tensor: &Tensor) -> Form {
        Form { shape: Dims::from_slice(tensor.shape()), dtype: tensor.dtype(), device: tensor.device() }
    }

    #[inline]
    pub fn check(&self, op: &'static str, argument: &'static str, tensor: &Tensor) -> Result<()> {
        if tensor.shape() == &self.shape[..] && tensor.dtype() == self.dtype && tensor.device() == self.device
        {
            return Ok(());
        }
        let expected = format_args!("{} {:?} on {}", self.dtype, self.shape, self.device);
        Err(backfuse_tensor::Error::argument(op, argument, format_args!("{tensor:?}"), expected))
    }
}

/// One output of a node.
#[derive(Clone)]
pub struct Edge {
    pub node: Arc<Node>,
    pub output: usize,
}

pub type Inputs = SmallVec<[Option<Edge>; 2]>;

pub struct Node {
    /// Larger than every input's, so descending ids are an order in which backward can run.
    pub id: u64,
    pub op: &'static str,
    /// `None` for an input that needs no gradient.
    pub inputs: Inputs,
    pub outputs: SmallVec<[Form; 1]>,
    pub kind: Kind,
}

pub enum Kind {
    Leaf(Box<Leaf>),
    /// `None` once a backward has freed it.
    Op(Mutex<Option<Arc<dyn Backward>>>),
}

impl Node {
    #[inline]
    pub fn new(op: &'static str, inputs: Inputs, outputs: SmallVec<[Form; 1]>, kind: Kind) -> Arc<Node> {
        Arc::new(Node { id: CREATED.fetch_add(1, Relaxed), op, inputs, outputs, kind })
    }
}

/// Everything through which a node can keep other nodes alive.
type Remains = (Inputs, Option<Arc<dyn Backward>>);

thread_local! {
    /// Present while this thread is dropping a node.
    static REMAINS: RefCell<Option<Vec<Remains>>> = const { RefCell::new(None) };
}

impl Drop for Node {
    /// A chain would overflow the stack if each node dropped the next, so the outermost drop does them all.
    fn drop(&mut self) {
        DROPPED.fetch_add(1, Relaxed);
        let Kind::Op(backward) = &mut self.kind else { return };
        let mut remains = Some((std::mem::take(&mut self.inputs), backward.get_mut().take()));
        let _ = REMAINS.try_with(|queue| {
            if let Some(queue) = &mut *queue.borrow_mut() {
                return queue.extend(remains.take());
            }
            queue.replace(Some(Vec::new()));
            while let Some(next) = remains.take() {
                drop(next);
                remains = queue.borrow_mut().as_mut().and_then(Vec::pop);
            }
            queue.replace(None);
        });
        // The queue is gone while the thread exits, so only the edges can be followed.
        let mut edges: Vec<Edge> = remains.into_iter().flat_map(|(inputs, _)| inputs).flatten().collect();
        while let Some(edge) = edges.pop() {
            edges.extend(
                Arc::into_inner(edge.node)
                    .into_iter()
                    .flat_map(|mut node| std::mem::take(&mut node.inputs))
                    .flatten(),
            );
        }
    }
}
