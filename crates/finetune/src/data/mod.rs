//! From a text file to batches of token ids.

use std::{fs, path::Path};

use anyhow::{Context, Result, anyhow, ensure};
use rand::{SeedableRng, seq::SliceRandom};
use rand_pcg::Pcg64Mcg;
use tokenizers::{EncodeOptions, Override};

use crate::Source;

/// The model-written text that `finetune` trains on when it is given none.
pub const SAMPLE: &str = include_str!("sample.txt");

/// The target that cross entropy ignores by default.
const PADDING: i32 = -100;

/// A UTF-8 file's text, without what depends on how it was saved: a byte-order mark, the kind of line
/// ends, and blank lines at either end.
pub fn read_text(path: &Path) -> Result<String> {
    let text =
        fs::read_to_string(path).with_context(|| format!("reading {} as UTF-8 text", path.display()))?;
    let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n");
    let blank_start = &text[..text.len() - text.trim_start().len()];
    Ok(text[blank_start.rfind('\n').map_or(0, |end| end + 1)..].trim_end().to_owned())
}

/// A text's token ids, cut into windows in which each token but the first is predicted once.
pub struct Corpus {
    ids: Vec<i32>,
    window: usize,
}

/// Windows side by side.
pub struct Batch {
    /// Windows, and tokens in each.
    pub shape: [usize; 2],
    /// What the model reads.
    pub inputs: Vec<i32>,
    /// The token after each input, or -100 past the end of the text.
    pub targets: Vec<i32>,
    /// The lengths of packed sequences, which lie end to end from the first token on, across the rows. Padding
    /// follows the last. `None` if each row is one sequence.
    pub lengths: Option<Vec<usize>>,
}

impl Batch {
    /// The number of tokens that are predicted.
    pub fn tokens(&self) -> usize {
        self.targets.iter().filter(|&&target| target != PADDING).count()
    }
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

    /// `window` is the most tokens that the model reads at once.
    pub fn new(ids: Vec<i32>, window: usize) -> Result<Corpus> {
        ensure!(ids.len() >= 2, "the text has {} tokens, and at least 2 are needed", ids.len());
        Ok(Corpus { window: window.clamp(1, ids.len() - 1), ids })
    }

    /// The number of windows.
    pub fn rows(&self) -> usize {
        (self.ids.len() - 1).div_ceil(self.window)
    }

    /// The windows with these numbers.
    pub fn batch(&self, windows: impl Iterator<Item = usize>) -> Batch {
        let mut batch =
            Batch { shape: [0, self.window], inputs: Vec::new(), targets: Vec::new(), lengths: None };
        for start in windows.map(|window| window * self.window) {
            batch.shape[0] += 1;
            batch.inputs.extend((start..start + self.window).map(|at| self.ids.get(at).unwrap_or(&0)));
            batch
                .targets
                .extend((start..start + self.window).map(|at| self.ids.get(at + 1).unwrap_or(&PADDING)));
        }
        batch
    }

    /// The numbers of the rows, pass after pass without end. With a seed, each pass is shuffled.
    pub fn order(&self, seed: Option<u64>) -> impl Iterator<Item = usize> {
        let mut random = seed.map(Pcg64Mcg::seed_from_u64);
        let pass = move || {
            let mut order: Vec<_> = (0..self.rows()).collect();
            random.iter_mut().for_each(|random| order.shuffle(random));
            order
        };
        std::iter::repeat_with(pass).flatten()
    }

    /// Batches of `size` rows, or of all if there are fewer, in [`Corpus::order`].
    pub fn batches(&self, size: usize, seed: Option<u64>) -> impl Iterator<Item = Batch> {
        let mut rows = self.order(seed);
        std::iter::repeat_with(move || self.batch(rows.by_ref().take(size.min(self.rows()))))
    }
}
