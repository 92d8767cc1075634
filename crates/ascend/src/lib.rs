//! The Ascend back end: CANN's libraries, memory, streams, operator launches and HCCL. It knows no op.
//!
//! [`raw`] declares the C interface, `checked` turns its statuses into errors, and the other modules own what
//! it creates. CANN is loaded when first needed, so building needs none of it.

mod buffer;
mod checked;
mod event;
mod fault;
mod hccl;
pub mod launch;
mod npu;
pub mod raw;
mod runtime;
mod stream;
mod transfer;

pub use buffer::Buffer;
pub use fault::FaultTable;
pub use hccl::{Communicator, HcclId};
pub use npu::{Npu, shutdown};
pub use runtime::device_count;
pub use stream::Stream;
