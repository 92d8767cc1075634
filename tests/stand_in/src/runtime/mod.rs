//! AscendCL: devices, memory, streams and events.

pub mod block;
pub mod census;
pub mod device;
pub mod memory;
pub mod stream;
