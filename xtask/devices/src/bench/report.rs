//! Floors, verdicts, and the table.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{job::Job, timing::OURS};

/// Past this, no cache holds a case.
const BEYOND_CACHES: usize = 128 << 20;

/// One case's times.
#[derive(Serialize, Deserialize)]
pub struct Row {
    #[serde(flatten)]
    pub job: Job,
    pub bytes: usize,
    pub flops: usize,
    pub floor_ms: Option<f64>,
    /// Medians, by implementation.
    pub ms: BTreeMap<String, f64>,
}

/// What `--json` writes.
#[derive(Serialize, Deserialize)]
pub struct Run {
    pub device: String,
    pub hardware: String,
    pub peers: String,
    /// Of the draw, if there was one.
    pub seed: Option<u64>,
    pub results: Vec<Row>,
    /// The copies and the square products.
    pub ceilings: Vec<Row>,
}

impl Row {
    pub fn new(job: Job, bytes: usize, flops: usize) -> Row {
        Row { job, bytes, flops, floor_ms: None, ms: BTreeMap::new() }
    }

    pub fn ours(&self) -> f64 {
        self.ms[OURS]
    }

    /// Over the best peer. One that is bound by its launches counts with its wall time, as we always do.
    pub fn speed_up(&self) -> Option<f64> {
        let counts = |name: &String| name != OURS && !self.ms.contains_key(&format!("{name} wall"));
        let best = self.ms.iter().filter(|(name, _)| counts(name)).map(|(_, &time)| time).reduce(f64::min);
        Some(best? / self.ours())
    }

    fn best(&self) -> f64 {
        self.ms.values().copied().fold(f64::INFINITY, f64::min)
    }
}

impl Run {
    /// A floor takes the best rate that any implementation reached with as many threads, in any row or ceiling.
    pub fn find_floors(&mut self) {
        let floor = |row: &Row| {
            let alike = self.all().filter(|other| other.job.manner.one_thread == row.job.manner.one_thread);
            let best_rate = |work: &dyn Fn(&Row) -> usize| {
                alike.clone().map(|other| work(other) as f64 / other.best()).fold(0.0, f64::max)
            };
            // Forward alone may only read, which is quicker than a copy.
            let copy = best_rate(&|other| {
                if other.bytes >= BEYOND_CACHES && !other.job.manner.forward { other.bytes } else { 0 }
            });
            let matmul = best_rate(&|other| if other.job.dtype == row.job.dtype { other.flops } else { 0 });
            // An absent rate gives NaN, which `max` passes over.
            Some((row.bytes as f64 / copy).max(row.flops as f64 / matmul)).filter(|&floor| floor > 0.0)
        };
        let floors = Vec::from_iter(self.all().map(floor));
        self.results
            .iter_mut()
            .chain(&mut self.ceilings)
            .zip(floors)
            .for_each(|(row, floor)| row.floor_ms = floor);
    }

    fn all(&self) -> impl Iterator<Item = &Row> + Clone {
        self.results.iter().chain(&self.ceilings)
    }

    /// Our time over the one that we aim for. On the CPU that is half the peer's or 1.25 floors, whichever is longer.
    /// Elsewhere it is the peer's with 3% for noise, and at most 1.2 floors where memory bounds a large case.
    fn gap(&self, row: &Row) -> Option<f64> {
        let (peer, floor) = (row.speed_up()? * row.ours(), row.floor_ms.unwrap_or(0.0));
        let aim = match self.device.as_str() {
            "cpu" => (peer / 2.0).max(1.25 * floor),
            _ if row.flops == 0 && row.bytes >= 2 * BEYOND_CACHES => (1.03 * peer).min(1.2 * floor),
            _ => 1.03 * peer,
        };
        Some(row.ours() / aim)
    }

    /// A draw comes with its worst case first, and with its means.
    pub fn print(&self) {
        for ceiling in &self.ceilings {
            let (work, unit) =
                if ceiling.flops == 0 { (ceiling.bytes, "GB/s") } else { (ceiling.flops, "GFLOP/s") };
            println!(
                "{}: {:.1} {unit}",
                ceiling.job,
                work as f64 / ceiling.floor_ms.unwrap_or(f64::NAN) / 1e6
            );
        }
        let mut rows = Vec::from_iter(&self.results);
        if self.seed.is_some() {
            rows.sort_by(|a, b| self.gap(b).unwrap_or(0.0).total_cmp(&self.gap(a).unwrap_or(0.0)));
        }
        println!(
            "{:<62} {:>9} {:>9} {:>7} {:>8} {:>5}  peers (ms)",
            "case", "ms", "floor", "/floor", "speed-up", "gap"
        );
        rows.into_iter().chain(&self.ceilings).for_each(|row| self.print_row(row));
        if self.seed.is_some() {
            self.print_mean("all", |_| true);
            self.print_mean("under 1 ms", |row| row.ours() < 1.0);
            self.print_mean("over 1 ms", |row| row.ours() >= 1.0);
        }
    }

    fn print_row(&self, row: &Row) {
        let show =
            |value: Option<f64>, digits: usize| value.map_or("-".into(), |value| format!("{value:.digits$}"));
        let peers =
            row.ms.iter().filter(|(name, _)| *name != OURS).map(|(name, time)| format!("{name} {time:.3}"));
        println!(
            "{:<62} {:>9.3} {:>9} {:>7} {:>8} {:>5}  {}",
            row.job,
            row.ours(),
            show(row.floor_ms, 3),
            show(row.floor_ms.map(|floor| row.ours() / floor), 2),
            show(row.speed_up(), 2),
            show(self.gap(row), 2),
            Vec::from_iter(peers).join(", ")
        );
    }

    fn print_mean(&self, name: &str, is_in: fn(&Row) -> bool) {
        let rows = self.results.iter().filter(|row| is_in(row));
        let speed_ups = Vec::from_iter(rows.clone().filter_map(Row::speed_up));
        if !speed_ups.is_empty() {
            println!(
                "{name}: {} cases, geometric mean {:.2}x, {} slower than a peer, {} short of the aim",
                speed_ups.len(),
                geometric_mean(&speed_ups),
                speed_ups.iter().filter(|&&speed_up| speed_up < 1.0).count(),
                rows.filter(|row| self.gap(row) > Some(1.0)).count()
            );
        }
    }
}

pub fn geometric_mean(values: &[f64]) -> f64 {
    (values.iter().map(|value| value.ln()).sum::<f64>() / values.len() as f64).exp()
}
