//! One list of cases for each op, and the means to check a case against its f64 reference. The property
//! tests, `run-parity` and the benchmark all draw on it.

mod case;
mod cases;
mod compare;
mod devices;
mod features;
mod operand;
mod threads;
mod trial;

pub use case::{Benchmark, Case, Expected, Op, Window};
pub use cases::OPS;
pub use compare::{Comparison, Worst};
pub use devices::{devices, is_stand_in};
pub use features::{FEATURES, Feature};
pub use operand::{Arrangement, Fill, Operand};
pub use threads::{Threads, on_each};
pub use trial::{Instance, Trial};
