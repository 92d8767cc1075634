//! The other libraries: PyTorch, Liger-Kernel and torch_npu in a Python process that answers line by line, and candle.

use std::{
    collections::BTreeMap,
    env,
    io::{BufRead, BufReader, Write},
    path::PathBuf,
    process::{Child, ChildStdout, Command, Stdio},
};

use anyhow::{Context, Result};
use backfuse::Device;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::job::Job;
use xtask::{
    candle,
    tools::{output, python_environment, root},
};

/// Without this, glibc returns large blocks to the system and PyTorch spends most of its time on page faults.
const KEEP_FREED_MEMORY: &str =
    "glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold=68719476736:glibc.malloc.hugetlb=1";

pub struct Peers {
    python: Child,
    answers: BufReader<ChildStdout>,
    versions: String,
    compiles: bool,

    /// Set while the autograd chain is being timed.
    candle: Option<Command>,
}

impl Peers {
    /// `None` on an NPU without `torch_npu`, which must match its CANN and so is not installed for the user.
    pub fn start(device: Device, compiles: bool) -> Result<Option<Peers>> {
        if matches!(device, Device::Ascend(_)) && !is_installed("torch_npu") {
            eprintln!("the `python3` on the path has no torch_npu, so no peer is timed");
            return Ok(None);
        }
        let bundled = env::current_exe()?.with_file_name("peers/serve.py");
        let script = if bundled.exists() { bundled } else { root().join("xtask/peers/serve.py") };
        let mut command = Command::new(python(device)?);
        command.arg(script).arg(device.to_string()).env("GLIBC_TUNABLES", KEEP_FREED_MEMORY);
        let mut python =
            command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().context("starting Python")?;
        let answers = BufReader::new(python.stdout.take().expect("a pipe"));
        let mut peers = Peers { python, answers, versions: String::new(), compiles, candle: None };
        peers.versions = peers.ask(&json!({"do": "describe"}))?;
        Ok(Some(peers))
    }

    pub fn versions(&self) -> &str {
        &self.versions
    }

    /// Has each peer build, check and warm up the case.
    pub fn prepare(&mut self, job: &Job, sets: usize) -> Result<()> {
        // A bundle has no checkout to build candle from.
        self.candle =
            (job.op == "autograd" && root().exists()).then(|| candle::overhead(&job.shape)).transpose()?;
        self.ask(&json!({"do": "prepare", "job": job, "sets": sets, "compiles": self.compiles}))
    }

    /// One time from each peer, in milliseconds.
    pub fn sample(&mut self) -> Result<BTreeMap<String, f64>> {
        let mut times: BTreeMap<String, f64> = self.ask(&json!({"do": "sample"}))?;
        if let Some(candle) = &mut self.candle {
            times.insert("candle".into(), output(candle)?.trim().parse()?);
        }
        Ok(times)
    }

    fn ask<T: DeserializeOwned>(&mut self, request: &Value) -> Result<T> {
        let mut answer = String::new();
        writeln!(self.python.stdin.as_mut().expect("a pipe"), "{request}")?;
        self.answers.read_line(&mut answer)?;
        serde_json::from_str(&answer).context("the Python peers stopped; their error is above")
    }
}

impl Drop for Peers {
    fn drop(&mut self) {
        // Waiting closes its input, at which it ends.
        let _ = self.python.wait();
    }
}

fn is_installed(module: &str) -> bool {
    let probe = "import importlib.util, sys; sys.exit(importlib.util.find_spec(sys.argv[1]) is None)";
    Command::new("python3").args(["-c", probe, module]).status().is_ok_and(|status| status.success())
}

/// The `python3` on the path if it has PyTorch, and otherwise one of our own.
fn python(device: Device) -> Result<PathBuf> {
    if is_installed("torch") {
        return Ok("python3".into());
    }
    let packages: &[_] =
        if device == Device::Cpu { &["torch", "numpy"] } else { &["torch", "numpy", "liger-kernel"] };
    Ok(python_environment("peers", packages)?.join("python"))
}
