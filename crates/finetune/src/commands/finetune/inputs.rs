//! Reading what the flags name, and settling the defaults that depend on it.

use std::num::NonZeroUsize;

use anyhow::{Result, ensure};
use backfuse::Device;
use backfuse_finetune::{
    Source,
    model::{Lora, Model, Size},
    run::{Flags, Plan, Ranks, Record, Schedule, VERSION, fingerprint},
};
use serde_json::Value;

use super::Options;
use crate::commands::Setup;

/// One pass over a short text would be too few steps to learn from.
const FEWEST_DEFAULT_STEPS: usize = 20;

const DEFAULT_RANK: usize = 8;

pub struct Inputs {
    pub source: Source,
    pub model: Model,
    pub device: Device,
    pub plan: Plan,
    pub record: Record,
}

impl Inputs {
    pub fn read(options: &Options, flags: Flags, ranks: &Ranks) -> Result<Inputs> {
        let mut record =
            Record { version: VERSION, flags, rows_per_step: 0, fingerprints: Flags::new(), finished: false };
        let adapter = options.init_adapter.as_deref().map(Source::new).transpose()?;
        let setup = Setup::new(&options.model, ranks.device(options.device.as_deref())?)?;
        let plan = plan(options, &setup, ranks.count(), &mut record)?;
        let (mut model, Setup { source, device, .. }) = (setup.load(options.dtype)?, setup);
        if options.full || options.merge {
            Model::fetch_description(&source)?;
        }
        if options.deterministic {
            device.set_deterministic(true)?;
        }
        record.note_content("model", fingerprint(&source.json("config.json")?, &model.weights)?);

        let rank = options.lora_rank.map(usize::from);
        if let Some(adapter) = adapter {
            let lora = Lora::load(&adapter, &model.config, options.dtype, device)?;
            lora.require_trainable()?;
            let config: Value = adapter.json("adapter_config.json")?;
            ensure!(
                rank.is_none_or(|rank| config["r"] == rank),
                "--lora-rank differs from the {} of {adapter}",
                config["r"]
            );
            record.note_content("init-adapter", fingerprint(&config, &lora.weights)?);
            model.lora = Some(lora);
        } else if !options.full {
            let rank = record.settle("lora-rank", rank.unwrap_or(DEFAULT_RANK));
            let alpha = record.settle("lora-alpha", options.lora_alpha.unwrap_or(2.0 * rank as f64));
            model.lora =
                Some(Lora::new(&model.config, Size { rank, alpha }, options.seed, options.dtype, device)?);
        }
        Ok(Inputs { source, model, device, plan, record })
    }
}

fn plan(options: &Options, setup: &Setup, ranks: usize, record: &mut Record) -> Result<Plan> {
    let has_held_out = options.eval_data.is_some() || options.hold_out.is_some();
    ensure!(has_held_out || options.eval_every.is_none(), "--eval-every needs --eval-data or --hold-out");
    // An example must fit whole, whereas a text can be cut anywhere.
    let usual_window = if options.format.has_examples(options.data.as_deref()) { 1024 } else { 128 };
    let window = record.settle("seq-len", setup.window(options.seq_len, usual_window)?);
    let mut read = options.format.reader(&setup.source, window);
    let corpus = read(options.data.as_deref())?;
    record.note_content("data", corpus.fingerprint());
    let (corpus, held_out) = match (options.hold_out, &options.eval_data) {
        (Some(fraction), _) => corpus.hold_out(fraction).map(|(kept, held_out)| (kept, Some(held_out)))?,
        (None, Some(path)) => {
            let held_out = read(Some(path))?;
            record.note_content("eval-data", held_out.fingerprint());
            (corpus, Some(held_out))
        }
        (None, None) => (corpus, None),
    };

    let batch = options.batch.get();
    record.rows_per_step =
        batch.saturating_mul(options.accumulate.get()).saturating_mul(ranks).min(corpus.rows());
    let one_pass = corpus.rows().div_ceil(record.rows_per_step).max(FEWEST_DEFAULT_STEPS);
    let steps = record.settle("steps", options.steps.map_or(one_pass, NonZeroUsize::get));
    let lr = record.settle("lr", options.lr.unwrap_or(if options.full { 2e-5 } else { 5e-4 }));
    let eval_every = options.eval_every.map_or(steps.div_ceil(10), NonZeroUsize::get);
    Ok(Plan {
        corpus,
        seed: (!options.no_shuffle).then_some(options.seed),
        batch,
        schedule: Schedule { lr, warmup: options.warmup, decay: options.decay, steps },
        held_out: held_out.map(|corpus| (corpus, eval_every)),
        save_every: options.save_every,
    })
}
