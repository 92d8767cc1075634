//! The sharding rule of cross entropy. The loss and hard labels count as having a class axis of length 1.

use backfuse_tensor::{Error, Result};

use crate::{Mapping, mapping::merge};

const OP: &str = "cross_entropy";

/// What the rule needs to know of a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Attributes {
    /// The class axis; a negative one counts from the end.
    pub axis: isize,
    /// Whether the labels are distributions over the classes.
    pub soft_label: bool,
    /// Whether the input is logits, and not probabilities.
    pub use_softmax: bool,
}

impl Default for Attributes {
    fn default() -> Self {
        Attributes { axis: -1, soft_label: false, use_softmax: true }
    }
}

/// The mappings under which no tensor has to move.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mappings {
    /// Of the logits, or of their gradient.
    pub logits: Mapping,
    /// Of the labels.
    pub labels: Mapping,
    /// Of the softmax; empty without `use_softmax`.
    pub softmax: Mapping,
    /// Of the unreduced loss, or of its gradient. It is whole on every rank that shares a token.
    pub loss: Mapping,
}

/// From the inputs' mappings. The class axis may be split only if it is last, with hard labels and softmax.
pub fn forward(
    attributes: Attributes,
    logits: &[Option<usize>],
    labels: &[Option<usize>],
) -> Result<Mappings> {
    let class_axis = attributes.class_axis(logits.len())?;
    let merged = merge(OP, &[logits.to_vec(), attributes.of_labels(labels, class_axis)])?;
    if logits[class_axis].or(merged[class_axis]).is_some() && !attributes.may_split_classes(logits.len()) {
        let expected = "a class axis that is whole, or else last with hard labels and softmax";
        return Err(Error::argument(OP, "mappings", format_args!("{logits:?} and {labels:?}"), expected));
    }
    Ok(attributes.spread(merged, class_axis))
}

/// From the outputs' mappings. A class axis that may not be split becomes whole.
pub fn reverse(
    attributes: Attributes,
    softmax: &[Option<usize>],
    loss: &[Option<usize>],
) -> Result<Mappings> {
    let class_axis = attributes.class_axis(loss.len())?;
    let softmax = if attributes.use_softmax { softmax.to_vec() } else { vec![None; loss.len()] };
    let merged = merge(OP, &[whole_at(loss, class_axis), softmax])?;
    let merged =
        if attributes.may_split_classes(loss.len()) { merged } else { whole_at(&merged, class_axis) };
    Ok(attributes.spread(merged, class_axis))
}

/// For a backward from the softmax, which has the class axis whole.
pub fn gradient(
    attributes: Attributes,
    labels: &[Option<usize>],
    softmax: &[Option<usize>],
    loss_grad: &[Option<usize>],
) -> Result<Mappings> {
    let class_axis = attributes.class_axis(labels.len())?;
    let softmax = if softmax.is_empty() { vec![None; labels.len()] } else { softmax.to_vec() };
    let merged =
        merge(OP, &[attributes.of_labels(labels, class_axis), softmax, whole_at(loss_grad, class_axis)])?;
    Ok(attributes.spread(whole_at(&merged, class_axis), class_axis))
}

impl Attributes {
    /// The class axis of a tensor with `rank` axes.
    pub fn class_axis(self, rank: usize) -> Result<usize> {
        let axis = if self.axis < 0 { rank.checked_add_signed(self.axis) } else { Some(self.axis as usize) };
        let refusal =
            || Error::argument(OP, "axis", self.axis, format_args!("one of the logits' {rank} axes"));
        axis.filter(|&axis| axis < rank).ok_or_else(refusal)
    }

    fn may_split_classes(self, rank: usize) -> bool {
        self.class_axis(rank) == Ok(rank - 1) && !self.soft_label && self.use_softmax
    }

    fn of_labels(self, mapping: &[Option<usize>], class_axis: usize) -> Mapping {
        if self.soft_label { mapping.to_vec() } else { whole_at(mapping, class_axis) }
    }

    fn spread(self, merged: Mapping, class_axis: usize) -> Mappings {
        Mappings {
            labels: self.of_labels(&merged, class_axis),
            softmax: if self.use_softmax { merged.clone() } else { Vec::new() },
            loss: whole_at(&merged, class_axis),
            logits: merged,
        }
    }
}

fn whole_at(mapping: &[Option<usize>], whole: usize) -> Mapping {
    mapping.iter().enumerate().map(|(axis, dimension)| dimension.filter(|_| axis != whole)).collect()
}
