//! Plain text, tokenized piece by piece into the ids that it has as a whole.

use std::path::Path;

use anyhow::Result;

use super::{
    Corpus, Tokenizer,
    files::{Blocks, skip_blank_lines},
    map_in_parallel,
};

/// The bytes on each side of a cut that are taken to decide how the tokenizer reads it.
const CONTEXT: usize = 256;

/// A block in which this many ends of words lie inside tokens is not cut.
const CUTS_TRIED: usize = 16;

impl Corpus {
    /// Tokenizes `text` as transformers would, with the special tokens that the model's tokenizer adds.
    pub fn tokenize(tokenizer: &Tokenizer, text: &str, window: usize) -> Result<Corpus> {
        let [before, after] = tokenizer.frame();
        Corpus::new([before, tokenizer.encode(text)?, after].concat(), window)
    }

    /// As [`Corpus::tokenize`] of [`read_text`](super::read_text), without holding the text in memory.
    pub fn from_text(tokenizer: &Tokenizer, path: &Path, window: usize) -> Result<Corpus> {
        let mut cutter = Cutter { tokenizer, blocks: Blocks::open(path)?, rest: Piece::default() };
        let [mut ids, after] = tokenizer.frame();
        let pieces = std::iter::from_fn(|| cutter.next_piece().transpose());
        map_in_parallel(pieces, |piece| piece.encode(tokenizer), |more| ids.extend(more))?;
        ids.extend(after);
        Corpus::new(ids, window)
    }
}

/// A piece starts with the end of the one before, since some tokenizers treat a text's start specially.
#[derive(Default)]
struct Piece {
    text: String,
    /// How many of its tokens are the last piece's. `None` at the start of the file.
    repeated: Option<usize>,
}

impl Piece {
    fn encode(self, tokenizer: &Tokenizer) -> Result<Vec<i32>> {
        match self.repeated {
            None => tokenizer.encode(skip_blank_lines(&self.text)),
            Some(repeated) => Ok(tokenizer.encode(&self.text)?.into_iter().skip(repeated).collect()),
        }
    }
}

struct Cutter<'a> {
    tokenizer: &'a Tokenizer,
    blocks: Blocks,
    rest: Piece,
}

impl Cutter<'_> {
    fn next_piece(&mut self) -> Result<Option<Piece>> {
        while let Some(block) = self.blocks.next().transpose()? {
            let searched = self.rest.text.len();
            self.rest.text += &block;
            if let Some((cut, next)) = self.find_cut(searched)? {
                self.rest.text.truncate(cut);
                return Ok(Some(std::mem::replace(&mut self.rest, next)));
            }
        }
        self.rest.text.truncate(self.rest.text.trim_end().len());
        Ok(Some(std::mem::take(&mut self.rest)).filter(|last| !last.text.is_empty()))
    }

    /// A late end of a word, past `from`, at which what follows does not change the tokens before it; and the
    /// piece that goes on from there.
    fn find_cut(&self, from: usize) -> Result<Option<(usize, Piece)>> {
        let text = &self.rest.text;
        let last = text.floor_char_boundary(text.len().saturating_sub(CONTEXT)).max(from);
        let ends_of_words = text[from..last]
            .rmatch_indices(|next: char| !next.is_alphanumeric())
            .map(|(at, _)| from + at)
            .filter(|&at| text[..at].ends_with(char::is_alphanumeric));
        for cut in ends_of_words.take(CUTS_TRIED) {
            let start = text.floor_char_boundary(cut.saturating_sub(CONTEXT));
            let before = self.tokenizer.encode(&text[start..cut])?;
            let around = self.tokenizer.encode(&text[start..text.floor_char_boundary(cut + CONTEXT)])?;
            if around.starts_with(&before) {
                return Ok(Some((cut, Piece { text: text[start..].into(), repeated: Some(before.len()) })));
            }
        }
        Ok(None)
    }
}
