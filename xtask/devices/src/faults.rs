//! `plant-faults`: whether `run-parity` notices a broken CUDA kernel.
//!
//! Device code lies in this program as text, so a copy with a few bytes changed has the fault without a rebuild.

use std::{env, fs, process::Command};

use anyhow::{Context, Result, ensure};
use backfuse::Device;

use crate::map_on_threads;

/// The op that must fail, the kind of fault, a piece of device code, and what replaces it. A `~` stands for a space,
/// so that a piece is not found here as well.
const FAULTS: [[&str; 4]; 12] = [
    ["swiglu", "dropped tail", "if~(row~>=~in.packs)~return;", "if(row+1>=in.packs)return;"],
    ["l1_loss", "dropped tail", "at~<~pass.count;~at~+=~THREADS", "at+1<pass.count;at+=THREADS"],
    ["adamw", "dropped tail", "at~=~first;~at~<~count;~at++", "at=first;at+1<count;at++"],
    ["xent", "dropped tail", "if~(cut.member~<~2~*~PACK)~{", "if~(cut.member~<~PACK)~{"],
    ["elementwise", "dropped tail", "i~<~min(first~+~PACK,~run);", "i<min(first+PACK,run-1);"],
    ["rope", "wrong scale", "sine~=~sines[j]~*~direction;", "sine=sines[j]*direction*.99;"],
    ["geglu", "wrong scale", "3.f~*~formula.cubic", "2.f~*~formula.cubic"],
    ["xent", "wrong scale", "*~share)~:~term~*~slopes.term;", "*share):term*slopes.term*.99;"],
    ["adamw", "wrong scale", "grad~*~beta2.taken~*~grad;", "grad~*~beta1.taken~*~grad;"],
    ["norm", "missing barrier", "32]~=~value;\n~~~~~~~~__syncthreads();", "32]~=~value;\n"],
    ["xent", "missing barrier", "own~=~value;\n~~~~~~~~~~~~__syncthreads();", "own~=~value;\n"],
    ["dispatch", "missing barrier", "turn~^=~1)~{\n~~~~~~~~__syncthreads();", "turn~^=~1)~{\n"],
];

pub fn run() -> Result<()> {
    Device::Cuda(0).describe()?;
    let (program, folder) = (fs::read(env::current_exe()?)?, tempfile::tempdir()?);
    let mut copies = Vec::new();
    for (number, [op, _, right, wrong]) in FAULTS.into_iter().enumerate() {
        let path = folder.path().join(number.to_string());
        // For its permissions.
        fs::copy(env::current_exe()?, &path)?;
        fs::write(&path, planted(&program, right, wrong)?)?;
        copies.push((op, path));
    }
    let mut missed = 0;
    let counts = map_on_threads(&copies, usize::MAX, |(op, path)| {
        let report = path.with_extension("txt");
        Command::new(path)
            .args(["run-parity", "--device=cuda", "--op", op, "--report"])
            .arg(&report)
            .output()?;
        let report = fs::read_to_string(report)?;
        ensure!(!report.contains("NVRTC"), "a planted fault does not compile: {report}");
        Ok(report.lines().filter(|line| line.starts_with("  FAILED")).count())
    });
    for ([op, kind, ..], failures) in FAULTS.into_iter().zip(counts) {
        let failures = failures?;
        println!("{op:<12} {kind:<16} {failures:>3} cases fail");
        missed += usize::from(failures == 0);
    }
    ensure!(missed == 0, "{missed} faults went unnoticed");
    Ok(())
}

fn planted(program: &[u8], right: &str, wrong: &str) -> Result<Vec<u8>> {
    let [right, wrong] = [right, wrong].map(|text| text.replace('~', " "));
    ensure!(wrong.len() <= right.len(), "`{wrong}` is longer than `{right}`");
    let (mut copy, padded) = (program.to_vec(), format!("{wrong:len$}", len = right.len()));
    let mut places = memchr::memmem::find_iter(program, &right).peekable();
    places.peek().with_context(|| format!("no kernel has `{right}`"))?;
    places.for_each(|at| copy[at..][..padded.len()].copy_from_slice(padded.as_bytes()));
    Ok(copy)
}

#[test]
fn each_fault_has_its_place_in_a_kernel() {
    // Otherwise the linker would leave the kernels out of this test's program.
    std::hint::black_box(&backfuse_tests::OPS);
    let program = fs::read(env::current_exe().unwrap()).unwrap();
    for [.., right, wrong] in FAULTS {
        assert!(planted(&program, right, wrong).unwrap() != program, "{right}");
    }
}
