//! CANN's operators on backfuse's tensors, from which the ops compose their Ascend back ends.
//!
//! An [`Array`] is a tensor with arithmetic. Each step queues one or two of the vendor's simple operators, and
//! never waits for the device. The fused ones are in [`operators`].

mod arguments;
mod arithmetic;
mod array;
mod blocks;
mod fault;
mod indices;
pub mod operators;
mod queue;
pub mod usage;
mod writes;

use backfuse_ascend::raw::Declaration;

pub use arithmetic::Operand;
pub use array::Array;
pub use blocks::Block;
pub use indices::{Indices, Vouched};
pub use queue::Queue;

/// Once CANN's runtime has loaded: a line for each library that is tried, and one for the operators that are missing.
pub fn findings() -> Vec<String> {
    if !backfuse_ascend::raw::functions::aclInit.is_present() {
        return Vec::new();
    }
    let mut findings = Vec::from_iter(backfuse_ascend::raw::findings().map(String::from));
    let operators = operators::declarations();
    let missing = operators.iter().filter(|phases| !phases.iter().all(|phase| phase.is_present()));
    match &Vec::from_iter(missing.map(|[_, second]| second.name()))[..] {
        [] => {}
        missing if missing.len() == operators.len() => findings.push("no operator was found".into()),
        missing => findings.push(format!("missing operators: {}", missing.join(", "))),
    }
    findings
}
