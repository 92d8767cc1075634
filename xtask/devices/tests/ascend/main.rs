//! The Ascend back end where it differs from the others, on the stand-in for CANN. The other suites check its
//! results there.

mod devices;
mod failures;
mod loading;
mod parity;
mod stand_in;
