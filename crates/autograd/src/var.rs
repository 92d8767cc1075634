//! A tensor with its place in the graph.

use std::fmt;

use backfuse_elementwise::{full, randn};
use backfuse_tensor::{Context, DType, Device, Element, Error, Result, Tensor};

use crate::{
    BackwardOptions, engine,
    graph::{Edge, Form, Inputs, Kind, Node},
    leaf::Leaf,
};

/// A tensor under autograd. It is frozen unless it is [`trainable`](Var::trainable) or computed from one
/// that is. Clones share their value and their gradient.
#[derive(Clone)]
pub struct Var {
    value: Tensor,
    edge: Option<Edge>,
    /// The version at which `value` was what the graph says it is. Leaves and their views have none,
    /// since they may be updated between steps.
    version: Option<u64>,
}

/// A frozen value.
impl From<Tensor> for Var {
    #[inline]
    fn from(value: Tensor) -> Var {
        Var { value, edge: None, version: None }
    }
}

impl Var {
    /// A frozen copy of `values`, in row-major order.
    pub fn from_slice<T: Element>(values: &[T], shape: &[usize], device: Device) -> Result<Var> {
        Tensor::from_slice(values, shape, device).map(Var::from)
    }

    /// A frozen tensor with `value` everywhere.
    pub fn full(shape: &[usize], value: f32, dtype: DType, device: Device) -> Result<Var> {
        full(&Context::current(device)?, shape, dtype, value).map(Var::from)
    }

    /// A frozen tensor of normally distributed numbers with mean 0 and standard deviation `std`.
    pub fn randn(shape: &[usize], std: f32, seed: u64, dtype: DType, device: Device) -> Result<Var> {
        randn(&Context::current(device)?, shape, dtype, std, seed).map(Var::from)
    }

    /// A new leaf over the same memory, in which gradients accumulate. A tracked value must be
    /// [`detach`](Var::detach)ed first, so that a graph is never cut by accident.
    pub fn trainable(self) -> Result<Var> {
        if !self.dtype().is_float() || self.requires_grad() {
            return Err(Error::argument(
                "trainable",
                "self",
                format_args!("{self:?}"),
                "an untracked float tensor",
            ));
        }
        let node =
            Node::new("leaf", Inputs::new(), [Form::of(&self.value)].into(), Kind::Leaf(Box::default()));
        Ok(Var { edge: Some(Edge { node, output: 0 }), ..self })
    }

    /// The same memory, frozen.
    pub fn detach(&self) -> Var {
        self.value.clone().into()
    }

    /// The plain tensor. What is computed from it is not tracked.
    #[inline]
    pub fn value(&self) -> &Tensor {
        &self.value
    }

    /// The length of each axis.
    #[inline]
    pub fn shape(&self) -> &[usize] {
        self.value.shape()
    }

    /// The element type.
    #[inline]
    pub fn dtype(&self) -> DType {
        self.value.dtype()
    }

    /// Where the memory is.
    #[inline]
    pub fn device(&self) -> Device {
        self.value.device()
    }

    /// The value of a float tensor with one element.
    pub fn item(&self) -> Result<f32> {
        self.value.item()
    }

    /// Whether this is a trainable leaf, or was computed from one.
    #[inline]
    pub fn requires_grad(&self) -> bool {
        self.edge.is_some()
    }

    /// What has accumulated in a trainable leaf. A later backward leaves the returned tensor alone, unless
    /// it is a main gradient.
    pub fn grad(&self) -> Option<Tensor> {
        self.as_leaf()?.grad()
    }

    /// The buffer that [`Var::set_main_grad`] gave this leaf. An op's backward may add into it, and then give
    /// [`Gradient::Zero`](crate::Gradient::Zero).
    pub fn main_grad(&self) -> Option<Tensor> {
        self.as_leaf().filter(|leaf| leaf.has_main_grad())?.grad()
    }

    /// Forgets a trainable leaf's gradient, or zeroes its main gradient.
    pub fn zero_grad(&self) -> Result<()> {
        self.leaf("zero_grad")?.zero_grad()
    }

    /// From now on, adds this trainable leaf's gradients in place into `buffer`, which has its shape and is
    /// usually f32. Any gradient so far is dropped.
    pub fn set_main_grad(&self, buffer: Tensor) -> Result<()> {
        let check = Context::current(self.device())?.begin("set_main_grad", &buffer);
        check.float("buffer", &buffer)?;
        check.shape("buffer", &buffer, self.shape())?;
        check.writable("buffer", &buffer)?;
        self.leaf(check.op())?.set_main_grad(buffer);
        Ok(())
    }

    /// Adds this single number's gradient to every trainable leaf that it depends on, and frees the graph.
    pub fn backward(&self) -> Result<()> {
        if self.value.numel() != 1 {
            return Err(Error::shape(
                "backward",
                "self",
                self.shape(),
                "one element; use `backward_with` for more",
            ));
        }
        let one = full(&Context::current(self.device())?, self.shape(), self.dtype(), 1.0)?;
        self.backward_with(&one, BackwardOptions::default())
    }

    /// As [`Var::backward`], from an `upstream` gradient of this value's shape and dtype.
    pub fn backward_with(&self, upstream: &Tensor, options: BackwardOptions) -> Result<()> {
        Var::backward_from(&[(self, upstream)], options)
    }

    /// One backward from several values, each with its upstream gradient.
    pub fn backward_from(roots: &[(&Var, &Tensor)], options: BackwardOptions) -> Result<()> {
        let untracked = || {
            Error::argument(
                "backward",
                "self",
                "not tracked",
                "a value computed from a trainable one, outside `no_grad`",
            )
        };
        let edges = roots
            .iter()
            .map(|&(root, upstream)| Ok((root.checked_edge("backward")?.ok_or_else(untracked)?, upstream)));
        engine::backward(&edges.collect::<Result<Vec<_>>>()?, options)
    }

    /// An op's output. Integer outputs have no gradient.
    #[inline]
    pub(crate) fn produced(value: Tensor, edge: Option<Edge>, inputs: &[&Var]) -> Var {
        let views_leaf = inputs.iter().any(|input| {
            input.requires_grad() && input.version.is_none() && input.value.shares_storage(&value)
        });
        Var {
            version: (!views_leaf).then(|| value.version()),
            edge: edge.filter(|_| value.dtype().is_float()),
            value,
        }
    }

    /// Fails if the value was overwritten, since the graph would then describe other numbers.
    #[inline]
    pub(crate) fn checked_edge(&self, op: &'static str) -> Result<Option<&Edge>> {
        match (&self.edge, self.version, self.value.version()) {
            (Some(_), Some(expected), found) if expected != found => {
                Err(Error::Modified { op, shape: self.shape().to_vec(), expected, found })
            }
            (edge, ..) => Ok(edge.as_ref()),
        }
    }

    pub(crate) fn as_leaf(&self) -> Option<&Leaf> {
        match &self.edge.as_ref()?.node.kind {
            Kind::Leaf(leaf) => Some(leaf),
            Kind::Op(_) => None,
        }
    }

    pub(crate) fn leaf(&self, op: &'static str) -> Result<&Leaf> {
        self.as_leaf()
            .ok_or_else(|| Error::argument(op, "self", format_args!("{self:?}"), "a trainable leaf"))
    }
}

impl fmt::Debug for Var {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} ({})", self.value, self.edge.as_ref().map_or("frozen", |edge| edge.node.op))
    }
}
