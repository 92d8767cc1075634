//! From a file of text or of examples to batches of token ids.

mod chat;
mod corpus;
mod encoder;
mod files;
mod packing;
mod records;
mod text;
mod tokenizer;

use anyhow::Result;
use rayon::prelude::*;

pub use self::{
    corpus::{Batch, Corpus},
    encoder::{Encoder, Style},
    files::read_text,
    records::{Fields, Overlong},
    tokenizer::Tokenizer,
};

/// The model-written text that `finetune` trains on when it is given none.
pub const SAMPLE: &str = include_str!("sample.txt");

/// Maps a file's pieces on all threads and hands on the results in order. Only a few pieces are in memory at once.
fn map_in_parallel<T: Send, U: Send>(
    mut pieces: impl Iterator<Item = Result<T>>,
    map: impl Fn(T) -> Result<U> + Sync,
    mut take: impl FnMut(U),
) -> Result<()> {
    loop {
        let some: Vec<_> = pieces.by_ref().take(8 * rayon::current_num_threads()).collect();
        if some.is_empty() {
            return Ok(());
        }
        let results: Vec<_> = some.into_par_iter().map(|piece| map(piece?)).collect();
        results.into_iter().try_for_each(|result| result.map(&mut take))?;
    }
}
