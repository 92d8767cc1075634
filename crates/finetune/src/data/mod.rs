//! From a text file to batches of token ids.

mod corpus;

use std::{fs, path::Path};

use anyhow::{Context, Result, anyhow};
use tokenizers::{EncodeOptions, Override};

pub use self::corpus::{Batch, Corpus};
use crate::Source;

/// The model-written text that `finetune` trains on when it is given none.
pub const SAMPLE: &str = include_str!("sample.txt");

/// A UTF-8 file's text, without what depends on how it was saved: a byte-order mark, the kind of line
/// ends, and blank lines at either end.
pub fn read_text(path: &Path) -> Result<String> {
    let text =
        fs::read_to_string(path).with_context(|| format!("reading {} as UTF-8 text", path.display()))?;
    let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n");
    let blank_start = &text[..text.len() - text.trim_start().len()];
    Ok(text[blank_start.rfind('\n').map_or(0, |end| end + 1)..].trim_end().to_owned())
}

impl Corpus {
    /// Tokenizes `text` as transformers would, with the special tokens that the model's tokenizer adds.
    pub fn tokenize(source: &Source, text: &str, window: usize) -> Result<Corpus> {
        let failure = |error| anyhow!("the tokenizer of {source} failed: {error}");
        let tokenizer = tokenizers::from_str(&read_text(&source.get("tokenizer.json")?)?).map_err(failure)?;
        let mut whole = EncodeOptions::default();
        (whole.padding, whole.truncation) = (Override::Off, Override::Off);
        let encodings = tokenizer.encode(text, &whole).wait().map_err(failure)?;
        Corpus::new(
            encodings.iter().flat_map(|encoding| encoding.ids()).map(|&id| id as i32).collect(),
            window,
        )
    }
}
