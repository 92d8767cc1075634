//! Counts of what is live, for reports of leaks.

use super::event::EVENTS;
use super::memory::count_blocks;
use super::stream::STREAMS;
use crate::hccl::COMMUNICATORS;
use crate::op::descriptor::DESCRIPTORS;
use crate::op::executor::EXECUTORS;

pub type Census = Vec<(&'static str, usize)>;

pub fn everything() -> Census {
    take(|_| true)
}

pub fn on_device(device: usize) -> Census {
    take(|owner| owner == Some(device))
}

/// Counts the objects whose device, if they have one, is `wanted`.
fn take(wanted: impl Fn(Option<usize>) -> bool) -> Census {
    vec![
        ("device blocks", count_blocks(|device| device.is_some() && wanted(device))),
        ("host blocks", count_blocks(|device| device.is_none() && wanted(None))),
        ("streams", STREAMS.count(|stream| wanted(Some(stream.device)))),
        ("events", EVENTS.count(|event| wanted(Some(event.device)))),
        ("descriptors", DESCRIPTORS.count(|_| wanted(None))),
        ("executors", EXECUTORS.count(|_| wanted(None))),
        ("communicators", COMMUNICATORS.count(|communicator| wanted(Some(communicator.device)))),
    ]
}

pub fn describe(census: &Census) -> String {
    census.iter().map(|(kind, count)| format!("{kind} {count}")).collect::<Vec<_>>().join(", ")
}
