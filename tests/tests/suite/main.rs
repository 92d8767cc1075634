//! The tests that may share a process. Each runs on every device present.

#[path = "../common/mod.rs"]
mod common;
#[path = "../common/every_op.rs"]
mod every_op;

mod attention;
mod autograd;
mod bad_arguments;
mod experts;
mod graph_model;
mod harness;
mod known_faults;
mod layers;
mod losses;
mod npu_arrays;
mod properties;
mod ragged;
mod recomputing;
mod sharding;
mod tensors;

use proptest::test_runner::{Config, RngSeed, TestRunner};

/// Seeded, so that a failure repeats. `PROPTEST_RNG_SEED` picks other cases.
fn runner(cases: u32) -> TestRunner {
    let given = Config::default();
    let rng_seed = if given.rng_seed == RngSeed::Random { RngSeed::Fixed(0) } else { given.rng_seed };
    TestRunner::new(Config { cases, rng_seed, failure_persistence: None, ..given })
}
