//! The CPU back end: memory, threads, vectors and the matrix micro-kernel. It knows no op.

mod buffer;
mod floats;
mod matrix;
pub mod parallel;
pub mod product;
mod room;
pub mod simd;
pub mod transpose;

pub use buffer::{Buffer, release_idle, reset_peak, usage};
pub use floats::{Floats, FloatsMut};
pub use matrix::{Matrix, MatrixMut, convert};
pub use room::{require_room, try_vec};
