use std::{num::NonZeroUsize, path::PathBuf};

use anyhow::{Result, ensure};
use backfuse_finetune::train::evaluate;

use super::{data::Format, progress_bar, trained::Trained};

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    model: Trained,
    /// UTF-8 text, or JSON Lines if it ends in .jsonl
    #[arg(long, value_name = "FILE")]
    data: PathBuf,
    #[command(flatten)]
    format: Format,
    /// Tokens read at once [default: 1024, or the model's limit]
    #[arg(long, value_name = "S")]
    seq_len: Option<NonZeroUsize>,
    /// Print one JSON object, with `loss` and `tokens`
    #[arg(long)]
    json: bool,
}

pub fn run(options: &Options) -> Result<()> {
    let setup = options.model.setup()?;
    let corpus =
        options.format.reader(&setup.source, setup.window(options.seq_len, 1024)?)(Some(&options.data))?;
    let model = options.model.load(&setup)?;
    let bar = progress_bar(corpus.rows());
    let (loss, tokens) = evaluate(&model, &corpus, |windows| bar.inc(windows as u64))?;
    drop(bar);
    ensure!(
        loss.is_finite(),
        "the loss is {loss} in {}: a weight is not finite, or a value overflowed",
        options.model.dtype
    );
    match options.json {
        true => println!("{}", serde_json::json!({"loss": loss, "tokens": tokens})),
        false => println!("loss {loss:.5} (perplexity {:.2}) over {tokens} predicted tokens", loss.exp()),
    }
    Ok(())
}
