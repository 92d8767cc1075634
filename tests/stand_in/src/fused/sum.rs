//! Sums in the orders that the hardware takes them.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::atomic::{AtomicU64, Ordering};

use super::VECTOR_CORES;

const LANES: usize = 16;
const LONGEST_RUN: usize = 16 * LANES;

pub fn sum(values: &[f32], term: impl Fn(f32) -> f32 + Copy) -> f32 {
    sum_of_pairs(values, values, move |value, _| term(value))
}

pub fn dot(a: &[f32], b: &[f32]) -> f32 {
    sum_of_pairs(a, b, |a, b| a * b)
}

fn sum_of_pairs(a: &[f32], b: &[f32], term: impl Fn(f32, f32) -> f32 + Copy) -> f32 {
    if a.len() > LONGEST_RUN {
        let half = (a.len() / 2).next_multiple_of(LANES);
        return sum_of_pairs(&a[..half], &b[..half], term) + sum_of_pairs(&a[half..], &b[half..], term);
    }
    let mut lanes = [0.0; LANES];
    for (a, b) in a.chunks(LANES).zip(b.chunks(LANES)) {
        lanes.iter_mut().zip(a).zip(b).for_each(|((lane, &a), &b)| *lane += term(a, b));
    }
    for half in [8, 4, 2, 1] {
        (0..half).for_each(|lane| lanes[lane] += lanes[lane + half]);
    }
    lanes[0]
}

/// Puts pieces of work in the order in which their atomic additions land, which is new each time.
pub fn in_order_of_arrival<T>(pieces: impl Iterator<Item = T>, is_deterministic: bool) -> Vec<T> {
    static ARRIVALS: AtomicU64 = AtomicU64::new(0);
    let mut pieces: Vec<T> = pieces.collect();
    if !is_deterministic {
        let hasher = BuildHasherDefault::<DefaultHasher>::new();
        pieces.sort_by_cached_key(|_| hasher.hash_one(ARRIVALS.fetch_add(1, Ordering::Relaxed)));
    }
    pieces
}

/// Sums each column: every core takes a run of rows, and the cores' sums are added as they arrive.
pub fn column_sums(values: &[f32], width: usize, is_deterministic: bool) -> Vec<f32> {
    let add = |sums: &mut [f32], row: &[f32]| sums.iter_mut().zip(row).for_each(|(sum, value)| *sum += value);
    let rows_per_core = (values.len() / width).div_ceil(VECTOR_CORES).max(1);
    let mut totals = vec![0.0; width];
    for rows in in_order_of_arrival(values.chunks(rows_per_core * width), is_deterministic) {
        let mut sums = vec![0.0; width];
        rows.chunks(width).for_each(|row| add(&mut sums, row));
        add(&mut totals, &sums);
    }
    totals
}
