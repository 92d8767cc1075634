use std::{num::NonZeroUsize, path::PathBuf};

use anyhow::{Result, ensure};
use backfuse::{DType, Device};
use backfuse_finetune::{Source, model::Lora, train::evaluate};

use super::{Setup, data::Format, progress_bar};

#[derive(clap::Args)]
pub struct Options {
    /// A Hugging Face id or a folder
    #[arg(long, value_name = "ID|DIR")]
    model: String,
    /// UTF-8 text, or JSON Lines if it ends in .jsonl
    #[arg(long, value_name = "FILE")]
    data: PathBuf,
    #[command(flatten)]
    format: Format,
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
    let adapter = options.adapter.as_deref().map(Source::new).transpose()?;
    let setup @ Setup { device, .. } = Setup::new(&options.model, options.device)?;
    let corpus =
        options.format.read(&setup.source, Some(&options.data), setup.window(options.seq_len, 1024)?)?;
    let mut model = setup.load(options.dtype)?;
    model.lora =
        adapter.map(|adapter| Lora::load(&adapter, &model.config, options.dtype, device)).transpose()?;
    let bar = progress_bar(corpus.rows());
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
