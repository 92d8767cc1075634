//! The flags that say how a data file is read.

use std::{path::Path, sync::Arc};

use anyhow::{Context, Result, ensure};
use backfuse_finetune::{
    Source,
    data::{Corpus, Encoder, Fields, Overlong, SAMPLE, Style, Tokenizer},
};

const JSON_LINES: [&str; 3] = ["jsonl", "ndjson", "json"];

/// Training and generating share these, so that the same flags give the same prompt.
#[derive(clap::Args)]
pub struct Chat {
    /// Put a prompt that is a string into the model's chat template, as the user's message
    #[arg(long)]
    chat: bool,
    /// The system message before such a prompt
    #[arg(long, value_name = "TEXT", requires = "chat")]
    system: Option<String>,
}

impl Chat {
    pub fn style(&self) -> Style {
        if self.chat { Style::Chat { system: self.system.clone() } } else { Style::Plain }
    }
}

#[derive(clap::Args)]
pub struct Format {
    /// The field of JSON Lines that holds the prompt, such as question
    #[arg(long, value_name = "NAME", group = "field", requires = "completion_field")]
    prompt_field: Option<String>,
    /// The field that holds what is learned after the prompt, such as answer
    #[arg(long, value_name = "NAME", requires = "prompt_field", conflicts_with_all = ["text_field", "messages_field"])]
    completion_field: Option<String>,
    /// The field that holds a text, all of which is learned
    #[arg(long, value_name = "NAME", group = "field")]
    text_field: Option<String>,
    /// The field that holds a conversation
    #[arg(long, value_name = "NAME", group = "field")]
    messages_field: Option<String>,
    #[command(flatten)]
    chat: Chat,
    /// What becomes of an example that is longer than --seq-len
    #[arg(long, value_name = "HOW", value_enum, default_value_t)]
    overlong: Overlong,
}

impl Format {
    /// Reads each file, or else the built-in sample, in rows of at most `window` tokens. The tokenizer is loaded once,
    /// and only after the flags have been checked.
    pub fn reader(&self, source: &Source, window: usize) -> impl FnMut(Option<&Path>) -> Result<Corpus> {
        let mut loaded = None;
        move |path| {
            let (fields, is_records) = (self.fields(), self.has_examples(path));
            ensure!(is_records || !self.chat.chat, "--chat needs JSON Lines for --data, not plain text");
            ensure!(!is_records || path.is_some(), "a field is named, but no --data");
            let tokenizer = match &mut loaded {
                Some(tokenizer) => tokenizer,
                empty => empty.insert(Arc::new(Tokenizer::load(source)?)),
            };
            let Some(path) = path else { return Corpus::tokenize(tokenizer, SAMPLE.trim_end(), window) };
            let reading = || format!("reading {}", path.display());
            if !is_records {
                return Corpus::from_text(tokenizer, path, window).with_context(reading);
            }
            let encoder = Encoder::around(Arc::clone(tokenizer), source, self.chat.style())?;
            let (corpus, too_long) =
                Corpus::from_records(&encoder, path, fields.as_ref(), window, self.overlong)
                    .with_context(reading)?;
            if too_long > 0 {
                let fate = if self.overlong == Overlong::Drop { "left out" } else { "split" };
                eprintln!("Examples longer than {window} tokens, which are {fate}: {too_long}");
            }
            Ok(corpus)
        }
    }

    /// Whether the file is read as JSON Lines.
    pub fn has_examples(&self, path: Option<&Path>) -> bool {
        let extension = path.and_then(Path::extension).unwrap_or_default();
        self.fields().is_some() || JSON_LINES.iter().any(|one| extension.eq_ignore_ascii_case(one))
    }

    fn fields(&self) -> Option<Fields> {
        let pair = self.prompt_field.clone().zip(self.completion_field.clone());
        pair.map(|(prompt, completion)| Fields::Pair(prompt, completion))
            .or(self.text_field.clone().map(Fields::Text))
            .or(self.messages_field.clone().map(Fields::Messages))
    }
}
