//! Every test runs on the CPU, and with the `cuda` feature also on both kinds of candle's streams.

mod composed;
mod graph;
mod harness;
mod memory;
mod parity;
mod refusals;
