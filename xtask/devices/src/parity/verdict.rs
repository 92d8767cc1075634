//! Judging one case.

use std::{
    fmt,
    panic::{AssertUnwindSafe, catch_unwind},
};

use backfuse::{Device, Error, ascend::usage};
use backfuse_tests::Worst;
use serde::{Deserialize, Serialize};

use super::Planned;

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Outcome {
    Passed,
    Failed,
    /// The device lacks a library or an operator that the case needs.
    Refused,
}

#[derive(Serialize, Deserialize)]
pub struct Verdict {
    pub outcome: Outcome,
    /// Of the value nearest to its bound; `None` if it is not finite. Both are `None` if the case gave no values.
    pub error: Option<f64>,
    pub bound: Option<f64>,
    /// Which value that is, or what went wrong.
    pub at: String,
    /// The vendor's fused operators that ran on an NPU.
    pub fused: Vec<String>,
}

impl Verdict {
    /// An error or a panic is a failure of this case alone.
    pub fn of(Planned { trial, dtype, .. }: &Planned, device: Device) -> Verdict {
        let compare = || match dtype {
            None => device.release_idle_memory().and_then(|()| trial.instance(device)?.compare_windows()),
            Some(_) => trial.compare(device),
        };
        let (compared, usage) = usage::watch(|| catch_unwind(AssertUnwindSafe(compare)));
        let verdict = match compared {
            Ok(Ok(comparisons)) => {
                let worst = Worst::of(&comparisons);
                Verdict {
                    outcome: if worst.passes() { Outcome::Passed } else { Outcome::Failed },
                    error: Some(worst.error).filter(|error| error.is_finite()),
                    bound: Some(worst.bound.min(f64::MAX)),
                    at: worst.place,
                    fused: Vec::new(),
                }
            }
            Ok(Err(error @ Error::Unavailable { .. })) => {
                Verdict { outcome: Outcome::Refused, ..Verdict::failure(error) }
            }
            Ok(Err(error)) => Verdict::failure(error),
            Err(_) => Verdict::failure("it panicked"),
        };
        Verdict { fused: usage.fused.into_iter().map(String::from).collect(), ..verdict }
    }

    pub fn failure(cause: impl fmt::Display) -> Verdict {
        Verdict {
            outcome: Outcome::Failed,
            error: None,
            bound: None,
            at: cause.to_string(),
            fused: Vec::new(),
        }
    }

    /// The error and its bound, as they are printed.
    pub fn figures(&self) -> [f64; 2] {
        let unmeasured = if self.bound.is_some() { f64::INFINITY } else { f64::NAN };
        [self.error.unwrap_or(unmeasured), self.bound.unwrap_or(f64::NAN)]
    }

    /// The error as a share of its bound, or 0 if there is none.
    pub fn ratio(&self) -> f64 {
        let [error, bound] = self.figures();
        (error / bound).max(0.0)
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Outcome::Passed => "ok",
            Outcome::Failed => "FAILED",
            Outcome::Refused => "REFUSED",
        })
    }
}
