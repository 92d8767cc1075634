use std::{
    fs::{self, File},
    io::Write,
    num::NonZeroUsize,
    path::{Path, PathBuf},
    time::Instant,
};

use anyhow::{Context, Result, ensure};
use backfuse::{DType, Device};
use backfuse_finetune::{
    model::{Lora, Model},
    train::{self, Pending, Recompute, Trainer},
};
use serde_json::json;

use super::{Setup, data::Format, progress_bar};

/// One pass over a short text would be too few steps to learn from.
const FEWEST_DEFAULT_STEPS: usize = 20;

#[derive(clap::Args)]
pub struct Options {
    /// A Hugging Face id or a folder
    #[arg(long, value_name = "ID|DIR", default_value = "HuggingFaceTB/SmolLM2-135M")]
    model: String,
    /// A UTF-8 text file [default: a short built-in sample]
    #[arg(long, value_name = "FILE")]
    data: Option<PathBuf>,
    #[command(flatten)]
    format: Format,
    /// A new or empty folder for the result and log.jsonl [default: the first free runs/N]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// The adapter's rank
    #[arg(long, value_name = "R", default_value = "8")]
    lora_rank: NonZeroUsize,
    /// Train all weights instead of an adapter
    #[arg(long, conflicts_with = "lora_rank")]
    full: bool,
    /// [default: one pass over the text, but at least 20]
    #[arg(long, value_name = "N")]
    steps: Option<NonZeroUsize>,
    /// Sequences in a step
    #[arg(long, value_name = "B", default_value = "4")]
    batch: NonZeroUsize,
    /// Tokens in a sequence [default: 128, or the model's limit]
    #[arg(long, value_name = "S")]
    seq_len: Option<NonZeroUsize>,
    /// The learning rate [default: 5e-4, or 2e-5 with --full]
    #[arg(long, value_name = "X")]
    lr: Option<f64>,
    /// What backward computes again, to save memory [default: cheap, none with --full, or layers if no value follows]
    #[arg(long, visible_alias = "checkpoint-activations", value_name = "WHAT", num_args = 0..=1, default_missing_value = "layers")]
    recompute: Option<Recompute>,
    /// f32, bf16 or f16
    #[arg(long, default_value = "bf16")]
    dtype: DType,
    /// cpu, cuda[:N] or ascend[:N] [default: the first accelerator, or else cpu]
    #[arg(long)]
    device: Option<Device>,
    /// Seeds the adapter and the order of the data
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
    /// Repeat bit for bit on an accelerator too, at some cost in speed
    #[arg(long)]
    deterministic: bool,
    /// Take the sequences in the file's order
    #[arg(long)]
    no_shuffle: bool,
}

pub fn run(options: &Options) -> Result<()> {
    let lr = options.lr.unwrap_or(if options.full { 2e-5 } else { 5e-4 });
    ensure!((lr as f32).is_finite() && lr >= 0.0, "--lr is {lr}, expected a finite number of at least 0");
    options.out.as_deref().map_or(Ok(()), require_unused)?;
    let setup = Setup::new(&options.model, options.device)?;
    let corpus =
        options.format.read(&setup.source, options.data.as_deref(), setup.window(options.seq_len, 128)?)?;
    let (mut model, Setup { source, device, .. }) = (setup.load(options.dtype)?, setup);
    if options.deterministic {
        device.set_deterministic(true)?;
    }
    model.lora = (!options.full)
        .then(|| Lora::new(&model.config, options.lora_rank.get(), options.seed, options.dtype, device))
        .transpose()?;
    let recompute =
        options.recompute.unwrap_or(if options.full { Recompute::None } else { Recompute::Cheap });
    let mut trainer = Trainer::new(model, train::Options { recompute, ..Default::default() })?;

    let (out, mut log) = start_run(options.out.as_deref())?;
    if options.full {
        // Now, so that a failed download cannot cost a finished run.
        Model::save_description(&source, options.dtype, &out)?;
    }
    let steps = options
        .steps
        .map_or(corpus.rows().div_ceil(options.batch.get()).max(FEWEST_DEFAULT_STEPS), usize::from);
    eprintln!(
        "Training {source} for {steps} steps in {} on {device} ({})",
        options.dtype,
        device.describe()?
    );
    let (bar, mut losses) = (progress_bar(steps), None);
    for (step, batch) in
        (1..=steps).zip(corpus.batches(options.batch.get(), (!options.no_shuffle).then_some(options.seed)))
    {
        let start = Instant::now();
        let report = trainer
            .step(std::slice::from_ref(&batch), lr as f32)
            .and_then(Pending::wait)
            .with_context(|| format!("at step {step}"))?;
        backfuse::Context::current(device)?.synchronize()?;
        let rate = batch.tokens() as f64 / start.elapsed().as_secs_f64();
        let peak = device.memory()?.peak;
        let entry = json!({"step": step, "loss": report.loss, "grad_norm": report.grad_norm, "lr": lr, "tokens_per_s": rate, "peak_bytes": peak});
        log.write_all(format!("{entry}\n").as_bytes()).context("writing log.jsonl")?;
        losses.get_or_insert([report.loss; 2])[1] = report.loss;
        bar.set_message(format!("loss {:.4}, {rate:.0} tokens/s", report.loss));
        bar.inc(1);
    }
    drop(bar);

    match &trainer.model.lora {
        Some(lora) => lora.save(&source, &out)?,
        None => trainer.model.weights.write(&out.join("model.safetensors"))?,
    }
    let [first, last] = losses.unwrap_or_default();
    println!("loss {first:.4} at step 1, {last:.4} at step {steps}; saved in {}", out.display());
    Ok(())
}

fn require_unused(folder: &Path) -> Result<()> {
    let is_unused =
        !folder.exists() || fs::read_dir(folder).is_ok_and(|mut entries| entries.next().is_none());
    ensure!(
        is_unused,
        "{} is not an empty folder; choose another --out, so that nothing is overwritten",
        folder.display()
    );
    Ok(())
}

/// Makes the run's folder. Creating the log claims it, so that two runs cannot share one.
fn start_run(out: Option<&Path>) -> Result<(PathBuf, File)> {
    let first_free =
        || (1..).map(|number| Path::new("runs").join(format!("{number}"))).find(|folder| !folder.exists());
    let folder = out.map(Path::to_owned).or_else(first_free).unwrap_or_default();
    let log = fs::create_dir_all(&folder).and_then(|()| File::create_new(folder.join("log.jsonl")));
    Ok((folder.clone(), log.with_context(|| format!("starting a run in {}", folder.display()))?))
}
