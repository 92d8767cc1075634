//! Floors, and the table.

use std::collections::BTreeMap;

use backfuse::DType;
use serde_json::{Value, json};

use super::timing::OURS;

/// One case's times.
pub struct Row {
    pub op: &'static str,
    pub shape: Vec<usize>,
    pub dtype: DType,
    pub bytes: usize,
    pub flops: usize,
    /// Median milliseconds, by implementation.
    pub times: BTreeMap<String, f64>,
}

impl Row {
    fn best(&self) -> f64 {
        self.times.values().copied().fold(f64::INFINITY, f64::min)
    }

    fn peers(&self) -> impl Iterator<Item = (&String, &f64)> {
        self.times.iter().filter(|(name, _)| *name != OURS)
    }
}

/// Prints the rows with their floors, and returns the same as JSON. `ceilings` are the copy and the square
/// products. The floor takes the best rate that any implementation reached in any of them, or in any row.
pub fn print(rows: &[Row], ceilings: &[Row]) -> Vec<Value> {
    let best_rate = |rate: &dyn Fn(&Row) -> usize| {
        rows.iter().chain(ceilings).map(|row| rate(row) as f64 / row.best()).fold(0.0, f64::max)
    };
    // A case that fits in a cache says nothing about memory.
    let copy_rate = best_rate(&|row| if row.bytes >= 128 << 20 { row.bytes } else { 0 });
    let matmul_rate = |dtype| best_rate(&|row| if row.dtype == dtype { row.flops } else { 0 });
    for ceiling in ceilings {
        match ceiling.flops {
            0 => println!("memory: {:.1} GB/s", copy_rate / 1e6),
            _ => println!("{} matmul: {:.0} GFLOP/s", ceiling.dtype, matmul_rate(ceiling.dtype) / 1e6),
        }
    }
    println!(
        "{:<16} {:<18} {:<5} {:>9} {:>9} {:>7} {:>8}  peers (ms)",
        "op", "shape", "dtype", "ms", "floor", "/floor", "speed-up"
    );
    let print_row = |row: &Row| {
        // An absent rate gives NaN, which `max` passes over.
        let floor = Some((row.bytes as f64 / copy_rate).max(row.flops as f64 / matmul_rate(row.dtype)))
            .filter(|&floor| floor > 0.0);
        let (ours, best_peer) = (row.times[OURS], row.peers().map(|(_, &time)| time).reduce(f64::min));
        let shape = row.shape.iter().map(usize::to_string).collect::<Vec<_>>().join("x");
        let show =
            |value: Option<f64>, digits: usize| value.map_or("-".into(), |value| format!("{value:.digits$}"));
        let peers: Vec<_> = row.peers().map(|(name, time)| format!("{name} {time:.3}")).collect();
        let (over_floor, speed_up) =
            (show(floor.map(|floor| ours / floor), 2), show(best_peer.map(|peer| peer / ours), 2));
        println!(
            "{:<16} {shape:<18} {:<5} {ours:>9.3} {:>9} {over_floor:>7} {speed_up:>8}  {}",
            row.op,
            row.dtype,
            show(floor, 3),
            peers.join(", ")
        );
        json!({"op": row.op, "shape": row.shape, "dtype": row.dtype.to_string(), "floor_ms": floor, "ms": row.times})
    };
    rows.iter().chain(ceilings).map(print_row).collect()
}
