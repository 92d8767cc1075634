//! Between text and token ids.

use std::cmp::Reverse;

use anyhow::{Context, Result, anyhow};
use regex::Regex;
use tokenizers::{DecodeOptions, EncodeOptions, Token};

use super::read_text;
use crate::Source;

/// Says that the special token after it is plain text. Unicode keeps this code point for a program's own use.
const ESCAPE: &str = "\u{fdd0}";

/// A model's `tokenizer.json`.
pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    special_ids: Vec<i32>,
    /// Matches how a special token is spelled, and [`ESCAPE`].
    special: Regex,
}

fn failure(error: tokenizers::Error) -> anyhow::Error {
    anyhow!("the tokenizer failed: {error}")
}

fn id_of(token: Token) -> i32 {
    u32::from(token) as i32
}

impl Tokenizer {
    /// Reads the model's tokenizer.
    pub fn load(source: &Source) -> Result<Tokenizer> {
        let inner = tokenizers::from_str(&read_text(&source.get("tokenizer.json")?)?)
            .map_err(failure)
            .with_context(|| format!("reading tokenizer.json of {source}"))?;
        let added = inner.get_added_vocabulary().get_added_tokens_decoder();
        let (special_ids, mut patterns): (_, Vec<_>) = added
            .filter(|(_, token)| token.special && !token.content.is_empty())
            .map(|(id, token)| (id as i32, regex::escape(&token.content)))
            .unzip();
        patterns.push(ESCAPE.into());
        patterns.sort_by_key(|pattern| Reverse(pattern.len()));
        Ok(Tokenizer { special: Regex::new(&patterns.join("|"))?, special_ids, inner })
    }

    /// The ids of `text` alone. Where it spells a special token, it gets that token.
    pub(super) fn encode(&self, text: &str) -> Result<Vec<i32>> {
        self.encode_with(text, false)
    }

    fn encode_with(&self, text: &str, specials_are_text: bool) -> Result<Vec<i32>> {
        let options = EncodeOptions::no_specials().without_padding().without_truncation();
        let (options, mut tokens) = (options.with_encode_special_tokens(specials_are_text), Vec::new());
        self.inner.encode_into(text, &options, &mut tokens).map_err(failure)?;
        Ok(tokens.into_iter().map(id_of).collect())
    }

    /// Marks the special tokens that `text` spells, so that [`Tokenizer::encode_escaped`] reads them as text.
    pub(super) fn escape(&self, text: &str) -> String {
        self.special.replace_all(text, format!("{ESCAPE}$0")).into_owned()
    }

    /// As [`Tokenizer::encode`], for a text with escaped parts.
    pub(super) fn encode_escaped(&self, text: &str) -> Result<Vec<i32>> {
        if !text.contains(ESCAPE) {
            return self.encode(text);
        }
        let (mut ids, mut plain, mut done, mut is_escaped) = (Vec::new(), String::new(), 0, false);
        for found in self.special.find_iter(text) {
            plain += &text[std::mem::replace(&mut done, found.end())..found.start()];
            match found.as_str() {
                literal if std::mem::take(&mut is_escaped) => plain += literal,
                ESCAPE => is_escaped = true,
                special => {
                    ids.extend(self.encode_with(&std::mem::take(&mut plain), true)?);
                    ids.extend(self.id(special));
                }
            }
        }
        ids.extend(self.encode_with(&(plain + &text[done..]), true)?);
        Ok(ids)
    }

    /// The special tokens that transformers puts before a text, and after it.
    pub(super) fn frame(&self) -> [Vec<i32>; 2] {
        let template = self.inner.get_post_processor().single();
        [&template.prefix, &template.suffix]
            .map(|tokens| tokens.iter().map(|&(token, _)| id_of(token)).collect())
    }

    pub(super) fn id(&self, token: &str) -> Option<i32> {
        self.inner.token_to_id(token).map(|id| id as i32)
    }

    pub(super) fn is_special(&self, id: i32) -> bool {
        self.special_ids.contains(&id)
    }

    /// Gives the text that each token after `prompt` adds: whole characters only, and no special tokens.
    pub fn decoder(&self, prompt: &[i32]) -> impl FnMut(i32) -> Result<String> + use<> {
        let prompt = prompt.iter().map(|&id| id as u32).collect();
        let mut stream = self.inner.decode_stream(prompt, DecodeOptions::default());
        move |id| Ok(stream.step(&[id as u32]).map_err(failure)?.unwrap_or_default())
    }
}
