//! AscendCL: devices, memory, streams and events.

pub mod block;
pub mod census;
pub mod copy;
pub mod device;
pub mod event;
pub mod memory;
pub mod stream;
pub mod version;
