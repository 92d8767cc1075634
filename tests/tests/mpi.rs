//! The sharded losses over MPI. This program starts itself under `mpirun`, where it is one of the ranks.

#[expect(dead_code, reason = "the other tests use the rest")]
#[path = "common/mod.rs"]
mod common;

use std::{env, process::Command, sync::Arc};

use backfuse::{
    Chunking, DType, Device, Head, Reduction, Result, Returns, Tensor, Var, XentOptions, cross_entropy_with,
    linear_cross_entropy_with,
    shard::{Collectives, Mpi, Sharding},
};

use crate::common::*;

const ON: On = On(Device::Cpu);
const TARGETS: [i64; 9] = [0, 1000, -100, 17, 400, 399, -100, 5, 777];

fn main() -> Result<()> {
    let Some(scenario) = env::var_os("BACKFUSE_MPI_SCENARIO") else {
        launch_all();
        return Ok(());
    };
    let group = Mpi::start()?;
    let is_odd_one = group.rank() == 1;
    match scenario.to_str() {
        Some("parity") => compare_with_unsharded(&group)?,
        Some("bad target") => drop(step(&group, 2, &[0, if is_odd_one { 99 } else { 1 }])?),
        Some("other shape") => {
            drop(step(&group, 2 + usize::from(is_odd_one), &[0; 3][..2 + usize::from(is_odd_one)])?)
        }
        // The others are in a collective when this rank fails in its own code.
        _ if is_odd_one => step(&group, 2, &[0; 2])?.reshape(&[7])?.backward()?,
        _ => step(&group, 2, &[0; 2])?.backward()?,
    }
    group.finish();
    Ok(())
}

fn launch_all() {
    let scenarios = [
        ("parity", None),
        ("bad target", Some("Index")),
        ("other shape", Some("number of tokens")),
        ("early exit", Some("reshape")),
    ];
    for ranks in ["2", "3"] {
        for (scenario, error) in scenarios {
            let mut mpirun = Command::new("mpirun");
            mpirun
                .args(["--oversubscribe", "--timeout", "120", "-n", ranks])
                .arg(env::current_exe().unwrap());
            // CI runs as root.
            mpirun.envs([
                ("OMPI_ALLOW_RUN_AS_ROOT", "1"),
                ("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1"),
                ("BACKFUSE_MPI_SCENARIO", scenario),
            ]);
            let output = mpirun.output().expect("Open MPI's mpirun");
            let printed = String::from_utf8_lossy(&output.stderr);
            // A job that ran into the time limit would end with another status.
            assert_eq!(output.status.code(), Some(i32::from(error.is_some())), "{scenario}: {printed}");
            assert!(printed.contains(error.unwrap_or_default()), "{scenario}: {printed}");
            println!("test mpi::{} with {ranks} ranks ... ok", scenario.replace(' ', "_"));
        }
    }
}

fn step(group: &Arc<Mpi>, tokens: usize, targets: &[i64]) -> Result<Var> {
    let [hidden, weight] = [tokens, 5].map(|rows| ON.randn(&[rows, 4], 0, DType::F32));
    let options = XentOptions { sharding: Some(Sharding::vocabulary(group.clone())), ..Default::default() };
    backfuse::linear_cross_entropy(&hidden.trainable()?, &weight, &ON.ids(targets), options)
}

fn compare_with_unsharded(group: &Arc<Mpi>) -> Result<()> {
    let bounds = if group.size() == 2 { &[0, 400, 1001][..] } else { &[0, 1, 400, 1001] };
    let (first, len) = (bounds[group.rank()], bounds[group.rank() + 1] - bounds[group.rank()]);
    let weight = Some(ON.randn(&[1001], 9, DType::F32).exp()?.value().clone());
    let loaded = XentOptions {
        weight,
        label_smoothing: 0.1,
        lse_square_scale: 0.01,
        softcap: Some(20.0),
        ..Default::default()
    };
    let returns = Returns { z_loss: true, token_accuracy: true, predicted_tokens: true, softmax: false };
    for options in
        [XentOptions::default(), loaded.clone(), XentOptions { reduction: Reduction::None, ..loaded }]
    {
        // Both losses of this rank's classes, or of all; and the gradients of this rank's.
        let run = |is_sharded: bool| -> Result<(Vec<Tensor>, Vec<i64>)> {
            let options = XentOptions {
                sharding: is_sharded.then(|| Sharding::vocabulary(group.clone())),
                ..options.clone()
            };
            let own = |tensor: &Tensor, axis, wanted: bool| {
                if wanted { tensor.narrow(axis, first, len) } else { Ok(tensor.clone()) }
            };
            let leaf = |shape: &[usize], axis| {
                Var::from(own(ON.randn(shape, 1, DType::F32).value(), axis, is_sharded)?).trainable()
            };
            let (logits, weight, bias) = (leaf(&[9, 1001], 1)?, leaf(&[1001, 16], 0)?, leaf(&[1001], 0)?);
            let (hidden, targets) = (ON.randn(&[9, 16], 2, DType::F32).trainable()?, ON.ids(&TARGETS));
            let head = Head {
                weight: &weight,
                bias: Some(&bias),
                chunking: Chunking { most_tokens: Some(4), ..Chunking::default() },
            };
            let (mut floats, mut predicted) = (Vec::new(), Vec::new());
            for (loss, extras) in [
                cross_entropy_with(&logits, &targets, options.clone(), returns)?,
                linear_cross_entropy_with(&hidden, head, &targets, options, returns)?,
            ] {
                loss.mul(&ON.randn(loss.shape(), 3, DType::F32))?.sum()?.backward()?;
                floats.extend([loss.value().clone(), extras.z_loss.unwrap(), extras.token_accuracy.unwrap()]);
                predicted.extend(extras.predicted_tokens.unwrap().to_vec::<i64>()?);
            }
            floats.extend([
                grad(&hidden),
                own(&grad(&logits), 1, !is_sharded)?,
                own(&grad(&weight), 0, !is_sharded)?,
                own(&grad(&bias), 0, !is_sharded)?,
            ]);
            Ok((floats, predicted))
        };
        let (sharded, whole) = (run(true)?, run(false)?);
        assert_eq!(sharded.1, whole.1);
        for (got, expected) in sharded.0.iter().zip(&whole.0) {
            let expected = expected.to_f32_vec()?;
            let largest = expected.iter().fold(0.0, |largest, value| value.abs().max(largest));
            assert_within(got, &expected, |_| 1e-5 * largest);
        }
    }
    Ok(())
}
