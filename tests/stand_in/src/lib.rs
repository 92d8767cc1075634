//! A strict imitation of CANN, for tests. One library serves as AscendCL, aclnn and HCCL.
//!
//! It makes the mistakes that a device would punish at random show every time: the host cannot read
//! device memory, queued work runs only when a synchronise needs it, and misuse is remembered.
//! [`control`] lists the functions and environment variables that steer it.

// The exports keep the vendor's names.
#![allow(non_snake_case)]

mod basic;
mod call;
mod cast;
mod control;
mod error;
mod fused;
mod handle;
mod hccl;
mod op;
mod runtime;
#[cfg(test)]
mod testing;
#[cfg(test)]
mod tests;
