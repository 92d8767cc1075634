//! Nodes and edges. Edges point from an op to its inputs only, and ops save plain tensors, so there are no cycles.

use std::{
    cell::{Cell, RefCell},
    mem::ManuallyDrop,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use backfuse_tensor::{Context, DType, Device, Dims, Result, Tensor, dims};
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

    /// Takes a gradient for each output that was used, and pushes one for each input, in order.
    fn run(
        &self,
        ctx: &Context,
        upstream: &[Option<Tensor>],
        gradients: &mut Vec<Option<Gradient>>,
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
        Form { shape: dims(tensor.shape()), dtype: tensor.dtype(), device: tensor.device() }
    }

    #[inline]
    pub fn check(&self, op: &'static str, argument: &'static str, tensor: &Tensor) -> Result<()> {
        if tensor.has_shape(&self.shape) && tensor.dtype() == self.dtype && tensor.device() == self.device {
            return Ok(());
        }
        let expected = format_args!("{} {:?} on {}", self.dtype, self.shape, self.device);
        Err(backfuse_tensor::Error::argument(op, argument, format_args!("{tensor:?}"), expected))
    }
}

/// One output of a node.
#[derive(Clone)]
pub struct Edge {
    pub node: triomphe::Arc<Node>,
    pub output: usize,
}

pub type Inputs = SmallVec<Option<Edge>, 2>;

pub struct Node {
    /// Larger than every input's, so descending ids are an order in which backward can run.
    pub id: u64,
    pub op: &'static str,
    /// `None` for an input that needs no gradient.
    pub inputs: Inputs,
    pub outputs: SmallVec<Form, 1>,
    pub kind: Kind,
}

pub enum Kind {
    Leaf(Box<Leaf>),
    Op(BackwardSlot),
}

/// `None` once a backward has freed it.
pub type BackwardSlot = Mutex<Option<Arc<dyn Backward>>>;

impl Node {
    #[inline]
    pub fn new(
        op: &'static str,
        inputs: Inputs,
        outputs: SmallVec<Form, 1>,
        kind: Kind,
    ) -> triomphe::Arc<Node> {
        triomphe::Arc::new(Node { id: CREATED.fetch_add(1, Relaxed), op, inputs, outputs, kind })
    }
}

/// By age.
impl Ord for Node {
    #[inline]
    fn cmp(&self, other: &Node) -> std::cmp::Ordering {
        self.id.cmp(&other.id)
    }
}

impl PartialOrd for Node {
    #[inline]
    fn partial_cmp(&self, other: &Node) -> Option<std::cmp::Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Node {
    #[inline]
    fn eq(&self, other: &Node) -> bool {
        self.id == other.id
    }
}

impl Eq for Node {}

/// Everything through which a node can keep other nodes alive.
type Remains = (Inputs, Option<Arc<dyn Backward>>);

/// How many nodes' drops may nest on a thread's stack.
const DEEPEST_DROP: usize = 32;

// Neither has a destructor, so both still work while the thread exits.
thread_local! {
    static DROP_DEPTH: Cell<usize> = const { Cell::new(0) };
    static PUT_OFF: ManuallyDrop<RefCell<Vec<Remains>>> = const { ManuallyDrop::new(RefCell::new(Vec::new())) };
}

impl Drop for Node {
    /// A chain would overflow the stack if each node dropped the next, so deep drops are left to the outermost.
    fn drop(&mut self) {
        DROPPED.fetch_add(1, Relaxed);
        let Kind::Op(backward) = &mut self.kind else { return };
        let (depth, backward) = (DROP_DEPTH.get(), backward.get_mut().take());
        if depth == DEEPEST_DROP {
            return PUT_OFF
                .with(|queue| queue.borrow_mut().push((std::mem::take(&mut self.inputs), backward)));
        }
        // Also after a panic in a user's saved state, or nothing put off later would ever be dropped.
        struct Restore(usize);
        impl Drop for Restore {
            fn drop(&mut self) {
                DROP_DEPTH.set(self.0);
            }
        }
        let _restore = Restore(DROP_DEPTH.replace(depth + 1));
        drop(backward);
        self.inputs.clear();
        while depth == 0
            && let remains = PUT_OFF.with(|queue| queue.take())
            && !remains.is_empty()
        {
            drop(remains);
        }
    }
}
