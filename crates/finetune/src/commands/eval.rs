use std::{num::NonZeroUsize, path::PathBuf};

use anyhow::{Result, ensure};
use backfuse::{DType, Device};
use backfuse_finetune::{Lora, Source, evaluate};

use super::{Setup, progress_bar, read_data};

#[derive(clap::Args)]
pub struct Options {
    /// A Hugging Face id or a folder
    #[arg(long, value_name = "ID|DIR")]
    model: String,
    /// A UTF-8 text file
    #[arg(long, value_name = "FILE")]
    data: PathBuf,
    /// A LoRA adapter in peft's format
    #[arg(long, value_name = "DIR")]
    adapter: Option<String>,
    /// Tokens read at once [default: 1024, or the model's limit]
    #[arg(long, value_name = "S")]
    seq_len: Option<NonZeroUsize>,
    /// f32, bf16 or f16
    #[arg(long, default_value = "f32")]
    dtype: DType,
    /// cpu, cuda[:N] or ascend[:N] [default: the first accelerator, or else cpu]
    #[arg(long)]
    device: Option<Device>,
    /// Print one JSON object, with `loss` and `tokens`
    #[arg(long)]
    json: bool,
}

pub fn run(options: &Options) -> Result<()> {
    let (text, adapter) =
        (read_data(&options.data)?, options.adapter.as_deref().map(Source::new).transpose()?);
    let Setup { device, mut model, corpus, .. } =
        Setup::new(&options.model, &text, (options.seq_len, 1024), options.dtype, options.device)?;
    model.lora =
        adapter.map(|adapter| Lora::load(&adapter, &model.config, options.dtype, device)).transpose()?;
    let bar = progress_bar(corpus.windows());
    let (loss, tokens) = evaluate(&model, &corpus, |windows| bar.inc(windows as u64))?;
    drop(bar);
    ensure!(
        loss.is_finite(),
        "the loss is {loss} in {}: a weight is not finite, or a value overflowed",
        options.dtype
    );
    match options.json {
        true => println!("{}", serde_json::json!({"loss": loss, "tokens": tokens})),
        false => println!("loss {loss:.5} (perplexity {:.2}) over {tokens} predicted tokens", loss.exp()),
    }
    Ok(())
}
