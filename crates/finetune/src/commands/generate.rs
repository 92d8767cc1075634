use std::io::{Write, stdout};

use anyhow::{Result, ensure};
use backfuse_finetune::{
    data::{Encoder, Style},
    model::Cache,
};

use super::{data::Chat, trained::Trained};

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    model: Trained,
    /// The text to continue or, with --chat, to answer
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    prompt: String,
    #[command(flatten)]
    chat: Chat,
    /// The most tokens to write
    #[arg(long, value_name = "N", default_value_t = 256)]
    max_tokens: usize,
}

pub fn run(options: &Options) -> Result<()> {
    let setup = options.model.setup()?;
    let encoder = Encoder::load(&setup.source, options.chat.style())?;
    let mut unread = encoder.prompt(&options.prompt)?;
    let (length, most) = (unread.len(), setup.config.longest_sequence);
    ensure!((1..=most).contains(&length), "the prompt has {length} tokens, expected 1 to {most}");
    if encoder.has_template() && matches!(options.chat.style(), Style::Plain) {
        eprintln!("The prompt is continued as it is. --chat would put it into the model's chat template.");
    }
    let model = options.model.load(&setup)?;

    let (mut cache, mut decode, mut out) = (Cache::default(), encoder.tokenizer.decoder(&unread), stdout());
    let limit = options.max_tokens.min(most - length + 1);
    for _ in 0..limit {
        let token = model.next_token(&mut cache, &unread)?;
        if encoder.is_end(token) {
            return Ok(writeln!(out)?);
        }
        write!(out, "{}", decode(token)?)?;
        out.flush()?;
        unread = vec![token];
    }
    writeln!(out)?;
    let cause = if limit == options.max_tokens { "--max-tokens" } else { "the model's longest sequence" };
    eprintln!("Stopped after {limit} tokens by {cause}.");
    Ok(())
}
