//! The flags of `finetune`.

use std::{num::NonZeroUsize, path::PathBuf};

use backfuse::{DType, Device};
use backfuse_finetune::{
    run::{Decay, Interval},
    train::Recompute,
};

use crate::commands::data::Format;

#[derive(clap::Parser)]
pub struct Options {
    /// A Hugging Face id or a folder
    #[arg(long, value_name = "ID|DIR", default_value = "HuggingFaceTB/SmolLM2-135M")]
    pub model: String,
    /// UTF-8 text, or JSON Lines [default: a short built-in sample]
    #[arg(long, value_name = "FILE")]
    pub data: Option<PathBuf>,
    #[command(flatten)]
    pub format: Format,
    /// A new or empty folder for the result and log.jsonl [default: the first free runs/N]
    #[arg(long, value_name = "DIR")]
    pub out: Option<PathBuf>,
    /// Continue the run in --out, with its own settings; more --steps extend it
    #[arg(long, requires = "out")]
    pub resume: bool,
    /// The adapter's rank [default: 8]
    #[arg(long, value_name = "R", conflicts_with = "full")]
    pub lora_rank: Option<NonZeroUsize>,
    /// The adapter's output is scaled by this over the rank [default: twice the rank]
    #[arg(long, value_name = "X", conflicts_with_all = ["full", "init_adapter"], value_parser = not_negative)]
    pub lora_alpha: Option<f64>,
    /// Start from this adapter in peft's format, with its rank and alpha
    #[arg(long, value_name = "DIR", conflicts_with = "full")]
    pub init_adapter: Option<String>,
    /// Also write the model with the adapter merged in, into the subfolder `merged`
    #[arg(long, conflicts_with = "full")]
    pub merge: bool,
    /// Train all weights instead of an adapter
    #[arg(long)]
    pub full: bool,
    /// Updates of the weights [default: one pass over the data, but at least 20]
    #[arg(long, value_name = "N")]
    pub steps: Option<NonZeroUsize>,
    /// Sequences that a device takes at once
    #[arg(long, value_name = "B", default_value = "4")]
    pub batch: NonZeroUsize,
    /// Batches that a device takes in a step
    #[arg(long, value_name = "N", default_value = "1")]
    pub accumulate: NonZeroUsize,
    /// Tokens in a sequence [default: 128 for text and 1024 for JSON Lines, or the model's limit]
    #[arg(long, value_name = "S")]
    pub seq_len: Option<NonZeroUsize>,
    /// The learning rate [default: 5e-4, or 2e-5 with --full]
    #[arg(long, value_name = "X", value_parser = not_negative)]
    pub lr: Option<f64>,
    /// Steps over which the learning rate rises from 0
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub warmup: usize,
    /// How the learning rate then falls to 0
    #[arg(long, value_name = "SHAPE", default_value = "none")]
    pub decay: Decay,
    /// AdamW's weight decay, which spares norms and biases
    #[arg(long, value_name = "X", default_value = "0", value_parser = not_negative)]
    pub weight_decay: f64,
    /// The largest norm of the gradient, or 0 for any
    #[arg(long, value_name = "X", default_value = "1", value_parser = not_negative)]
    pub clip: f64,
    /// Held-out data, whose loss is logged
    #[arg(long, value_name = "FILE")]
    pub eval_data: Option<PathBuf>,
    /// The share of --data to hold out instead, such as 0.05
    #[arg(long, value_name = "FRACTION", conflicts_with = "eval_data")]
    pub hold_out: Option<f64>,
    /// Steps between held-out losses [default: a tenth of the run]
    #[arg(long, value_name = "N")]
    pub eval_every: Option<NonZeroUsize>,
    /// Between checkpoints: steps, or a time such as 90s, 10m or 2h
    #[arg(long, value_name = "N|TIME", default_value = "10m")]
    pub save_every: Interval,
    /// What backward computes again, to save memory [default: cheap; none with --full; layers if no value follows]
    #[arg(long, visible_alias = "checkpoint-activations", value_name = "WHAT")]
    #[arg(num_args = 0..=1, default_missing_value = "layers")]
    pub recompute: Option<Recompute>,
    /// f32, bf16 or f16
    #[arg(long, default_value = "bf16")]
    pub dtype: DType,
    /// cpu, cuda[:N] or ascend[:N] [default: the first accelerator, or under mpirun each rank's own, or else cpu]
    #[arg(long, value_parser = |name: &str| name.parse::<Device>().map(|_| name.to_owned()))]
    pub device: Option<String>,
    /// Seeds the adapter and the order of the data
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub seed: u64,
    /// Repeat bit for bit on an accelerator too, at some cost in speed
    #[arg(long)]
    pub deterministic: bool,
    /// Take the sequences in the file's order
    #[arg(long)]
    pub no_shuffle: bool,
}

fn not_negative(text: &str) -> Result<f64, &'static str> {
    let is_fit = |&number: &f64| (number as f32).is_finite() && number >= 0.0;
    text.parse().ok().filter(is_fit).ok_or("expected a finite number of at least 0")
}
