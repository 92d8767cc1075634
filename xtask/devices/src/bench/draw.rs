//! Jobs drawn at random from what real models use.

use backfuse::{DType, Device};
use backfuse_tests::Op;
use rand::{RngExt, SeedableRng, seq::IndexedRandom};
use rand_pcg::Pcg64Mcg;

use super::job::{Job, Layout, Manner, footprint};

const MOST_TOKENS: f64 = 65536.0;
const WIDTHS: [usize; 16] =
    [576, 768, 896, 1024, 1536, 2048, 2560, 2880, 3072, 3584, 4096, 4864, 5120, 8192, 11008, 14336];
const VOCABULARIES: [usize; 9] = [30522, 32000, 49152, 50257, 100_352, 128_256, 151_936, 201_088, 262_144];
/// Of the queries, and of the keys.
const HEADS: [[usize; 2]; 8] = [[9, 3], [12, 12], [14, 2], [16, 8], [28, 4], [32, 4], [32, 8], [8, 1]];

/// An op and a dtype are drawn once, and then shapes until one is within what a run can wait for.
pub fn jobs(ops: &[&Op], dtypes: &[DType], device: Device, seed: u64) -> impl Iterator<Item = Job> {
    let mut random = Pcg64Mcg::seed_from_u64(seed);
    std::iter::from_fn(move || {
        let (op, &dtype) = (ops.choose(&mut random)?, dtypes.choose(&mut random)?);
        let (most_bytes, most_flops) = match (device, dtype) {
            // Without f16 instructions, PyTorch's backward reaches under 1 GFLOP/s.
            (Device::Cpu, DType::F16) => (1 << 30, 1e9),
            (Device::Cpu, _) => (1 << 30, 2e10),
            _ => (8 << 30, 1e13),
        };
        // An embedding's gradient is all backward, and its first input is not a matrix of rows.
        let is_embedding = op.axes.contains("vocabulary");
        let manner = Manner {
            layout: match random.random_range(0..4) {
                0 if !is_embedding => Layout::Transposed,
                1 if !is_embedding => Layout::Sliced,
                _ => Layout::Usual,
            },
            forward: random.random_ratio(1, 4) && !is_embedding,
            one_thread: random.random_ratio(1, 4) && device == Device::Cpu,
        };
        std::iter::repeat_with(|| Job::new(op.name, &shape(op, &mut random), dtype, manner)).find(|job| {
            job.benchmark()
                .is_ok_and(|it| it.bytes.max(footprint(&it)) <= most_bytes && it.flops as f64 <= most_flops)
        })
    })
}

fn shape(op: &Op, random: &mut Pcg64Mcg) -> Vec<usize> {
    let tokens = log_uniform(random, 1.0, MOST_TOKENS);
    let batch = if op.axes.contains("batch") { pick(random, &[1, 1, 2, 4, 8]).min(tokens) } else { 1 };
    let (heads, (experts, chosen)) =
        (pick(random, &HEADS), pick(random, &[(8, 2), (32, 4), (60, 4), (128, 8)]));
    let axis = |name: &str| match name.split(',').next().unwrap_or(name) {
        "batch" => batch,
        "rows" | "tokens" => tokens / batch,
        "width" | "inputs" | "outputs" => usual_or_odd(random, &WIDTHS),
        "classes" | "vocabulary" => usual_or_odd(random, &VOCABULARIES),
        "heads" | "q heads" => heads[0],
        "key heads" | "k heads" => heads[1],
        "size" => pick(random, &[64, 64, 72, 80, 96, 128, 128, 128, 256]),
        "experts" | "groups" => experts,
        "chosen" => chosen,
        "rank" => pick(random, &[4, 8, 16, 64]),
        other => unreachable!("no way to draw `{other}`"),
    };
    op.axes.split(" x ").map(axis).collect()
}

/// One in eight is odd, and as many are prime.
fn usual_or_odd(random: &mut Pcg64Mcg, usual: &[usize]) -> usize {
    let odd = log_uniform(random, usual[0] as f64, (usual[usual.len() - 1] - 1) as f64) | 1;
    let is_prime = |number: &usize| (2..=number.isqrt()).all(|factor| !number.is_multiple_of(factor));
    match random.random_range(0..8) {
        0 => odd,
        1 => (2..=odd).rfind(is_prime).unwrap_or(odd),
        _ => pick(random, usual),
    }
}

fn log_uniform(random: &mut Pcg64Mcg, least: f64, most: f64) -> usize {
    (least * (most / least).powf(random.random())).round() as usize
}

fn pick<T: Copy>(random: &mut Pcg64Mcg, choices: &[T]) -> T {
    choices[random.random_range(0..choices.len())]
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use backfuse_tests::OPS;

    use super::*;

    #[test]
    fn a_seed_repeats_its_draw_which_reaches_every_op_and_both_ends_of_the_tokens() {
        let ops = Vec::from_iter(OPS.iter().filter(|op| !op.axes.is_empty()));
        let draw = |seed| Vec::from_iter(jobs(&ops, &DType::FLOATS, Device::Cuda(0), seed).take(600));
        let names = |seed| Vec::from_iter(draw(seed).iter().map(Job::to_string));
        assert!(names(1) == names(1) && names(1) != names(2));
        assert_eq!(BTreeSet::from_iter(draw(1).into_iter().map(|job| job.op)).len(), ops.len());
        let rows =
            Vec::from_iter(draw(1).into_iter().filter(|job| job.shape.len() == 2).map(|job| job.shape[0]));
        assert!(rows.contains(&1) && rows.iter().any(|&rows| rows > 40_000));
    }
}
