//! `finetune`: from the flags to a run, and from the run to its result.

mod inputs;
mod options;
mod settings;

pub use options::Options;

use std::{fs, path::Path, process::ExitCode};

use anyhow::{Context, Result, ensure};
use backfuse_finetune::{
    Source,
    model::Model,
    run::{self, Entry, Flags, Folder, MERGED, Ranks, Record, Run, STOPPED},
    train::{self, Recompute, Trainer},
};
use clap::ArgMatches;

use self::inputs::Inputs;
use super::progress_bar;

/// `matches` are what `options` were parsed from.
pub fn run(options: Options, matches: &ArgMatches) -> Result<ExitCode> {
    let mut ranks = Ranks::start()?;
    let status = start_or_resume(options, matches, &mut ranks)?;
    ranks.finish();
    Ok(status)
}

/// A run that is being continued.
struct Earlier {
    record: Record,
    /// Only the first rank has it.
    folder: Option<Folder>,
}

fn start_or_resume(options: Options, matches: &ArgMatches, ranks: &mut Ranks) -> Result<ExitCode> {
    let (out, given) = (options.out.clone(), settings::given(matches));
    let resumed = out.as_deref().filter(|_| options.resume);
    let Some((out, record)) = resumed.zip(resumed.map(Record::read).transpose()?.flatten()) else {
        if let Some(out) = &out {
            // The same command serves whether or not its first try got as far as leaving a record.
            let has_settings = !options.resume || !given.is_empty();
            ensure!(
                has_settings,
                "{} holds no run to resume; give the flags to start it with",
                out.display()
            );
            Folder::require_unused(out)?;
        }
        return train(&options, settings::with_defaults(matches), None, ranks);
    };
    let folder = ranks.is_first().then(|| Folder::open(out)).transpose()?;
    let context = || format!("resuming {}", out.display());
    let (options, flags) = settings::resumed(&record.flags, given).with_context(context)?;
    if settings::are_fulfilled(&record, &flags) {
        folder.inspect(|_| println!("{} is finished; more --steps would extend it", out.display()));
        return Ok(ExitCode::SUCCESS);
    }
    let options = Options { out: Some(out.to_owned()), ..options };
    train(&options, flags, Some(Earlier { record, folder }), ranks)
}

fn train(options: &Options, flags: Flags, earlier: Option<Earlier>, ranks: &mut Ranks) -> Result<ExitCode> {
    let Inputs { source, model, device, plan, record } = Inputs::read(options, flags, ranks)?;
    let (steps, out) = (plan.schedule.steps, options.out.as_deref());
    let mut trainer = Trainer::new(
        model,
        train::Options {
            weight_decay: options.weight_decay as f32,
            largest_norm: Some(options.clip as f32).filter(|&clip| clip > 0.0).unwrap_or(f32::INFINITY),
            recompute: options.recompute.unwrap_or(if options.full {
                Recompute::None
            } else {
                Recompute::Cheap
            }),
            group: ranks.join(device)?,
        },
    )?;
    let mut saved = 0;
    if let Some((earlier, out)) = earlier.as_ref().zip(out) {
        record.check_continues(&earlier.record).with_context(|| format!("resuming {}", out.display()))?;
        saved = run::restore(out, &mut trainer, &record)?;
        let taken = settings::steps_finished(&earlier.record).unwrap_or(saved);
        ensure!(steps >= taken, "--steps is {steps}, but {} has taken {taken}", out.display());
    }
    // The first rank changes nothing until the others have read all that they need.
    let shared = format!("{:?} {} {:?} {saved}", record.fingerprints, record.rows_per_step, plan.schedule);
    ranks.require_same("models, data, settings or checkpoints; do all of them see --out?", &shared)?;

    let stop = run::catch_signals()?;
    let mut folder = match earlier {
        Some(earlier) => earlier.folder,
        None => ranks.is_first().then(|| Folder::create(out)).transpose()?,
    };
    let mut bar = indicatif::ProgressBar::hidden();
    if let Some(folder) = &mut folder {
        folder.start(&record, saved)?;
        let from = if saved > 0 { format!(" from step {saved}") } else { String::new() };
        let others =
            if ranks.count() > 1 { format!(", the first of {} ranks", ranks.count()) } else { String::new() };
        let (dtype, description) = (options.dtype, device.describe()?);
        eprintln!("Training {source} for {steps} steps{from} in {dtype} on {device} ({description}){others}");
        bar = progress_bar(steps).with_position(saved as u64);
        bar.reset_eta();
    }
    let mut run = Run { trainer, record, folder, saved };
    let reached = run.train(&plan, &stop, move |entry| {
        bar.set_message(format!("loss {:.4}, {:.0} tokens/s", entry.loss, entry.tokens_per_s));
        bar.inc(1);
    });

    let Run { trainer, record, folder: Some(folder), saved } = run else {
        return Ok(if reached? < steps { STOPPED.into() } else { ExitCode::SUCCESS });
    };
    let resume = format!("backfuse finetune --resume --out {}", folder.path().display());
    let kept = || match saved {
        0 => format!("{} has no checkpoint yet", folder.path().display()),
        _ => format!("the checkpoint of step {saved} is intact, and `{resume}` continues from it"),
    };
    let explain = |error: anyhow::Error| anyhow::anyhow!("{error:#}\n{}", kept());
    if reached.map_err(explain)? < steps {
        eprintln!("Stopped and saved at step {saved}. To continue: {resume}");
        return Ok(STOPPED.into());
    }
    // The optimiser's memory is wanted for merging.
    let model = trainer.into_model();
    write_result(model, &source, folder.path(), options.merge)
        .and_then(|()| folder.finish(&record))
        .map_err(explain)?;
    println!("{}saved in {}", summary(folder.entries()), folder.path().display());
    Ok(ExitCode::SUCCESS)
}

fn write_result(model: Model, source: &Source, out: &Path, merge: bool) -> Result<()> {
    model.save(source, out)?;
    if merge {
        // Apart, since transformers would load an adapter in the same folder instead.
        let merged = out.join(MERGED);
        fs::create_dir_all(&merged).with_context(|| format!("making {}", merged.display()))?;
        model.merge()?.save(source, &merged)?;
    }
    Ok(())
}

fn summary(entries: &[Entry]) -> String {
    let (Some(first), Some(last)) = (entries.first(), entries.last()) else { return String::new() };
    let held_out = last.eval_loss.map(|loss| format!("held-out loss {loss:.4}; ")).unwrap_or_default();
    format!(
        "loss {:.4} at step {}, {:.4} at step {}; {held_out}",
        first.loss, first.step, last.loss, last.step
    )
}
