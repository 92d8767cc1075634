//! Which keys a query sees, under each sparse mode.

use std::ops::Range;

use crate::op::*;

/// The score of a hidden key. It is finite, so a row that sees nothing averages the values.
pub const HIDDEN: f32 = f32::MIN;

const TRIANGLE_SIZE: usize = 2048;
const UNLIMITED: i64 = i32::MAX as i64;

enum Source {
    Nothing,
    /// A flag per score, where 1 hides the key.
    Flags(Tensor),
    /// The fixed pattern that the device cuts its causal masks from.
    Triangle(Tensor),
}

/// The device visits only keys from `before` ahead of a query's position to `after` past it.
pub struct Mask {
    source: Source,
    before: i64,
    after: i64,
    /// Batch, heads, queries and keys.
    scores: [usize; 4],
}

impl Mask {
    pub fn new(mask: Option<Tensor>, sparse_mode: i64, window: [i64; 2], scores: [usize; 4]) -> Result<Self> {
        require!((0..=4).contains(&sparse_mode), "the stand-in lacks sparse mode {sparse_mode}");
        let [batch, _, queries, keys] = scores;
        let Some(mask) = mask else {
            return Ok(Self { source: Source::Nothing, before: UNLIMITED, after: UNLIMITED, scores });
        };
        mask.require_dtype(&[DType::Bool, DType::U8])?;
        let shift = keys as i64 - queries as i64;
        let [before, after] = match sparse_mode {
            0 => window.map(|tokens| tokens.clamp(-UNLIMITED, UNLIMITED)),
            1 => [UNLIMITED; 2],
            2 => [UNLIMITED, 0],
            3 => [UNLIMITED, shift],
            _ => [window[0].min(UNLIMITED) - shift, window[1].min(UNLIMITED) + shift],
        };
        let holds_scores = before + after >= 0 && -before < keys as i64 && -after < queries as i64;
        require!(holds_scores, "preTokens {before} and nextTokens {after} leave no score");
        let source = if sparse_mode >= 2 {
            mask.require_shape(&[TRIANGLE_SIZE; 2])?;
            Source::Triangle(mask)
        } else {
            let shapes = [&scores[2..], &[1, 1, queries, keys], &[batch, 1, queries, keys], &scores];
            require!(
                shapes.contains(&mask.shape()),
                "the mask's shape {:?} is not in {shapes:?}",
                mask.shape()
            );
            Source::Flags(mask)
        };
        Ok(Self { source, before, after, scores })
    }

    /// Whether the window alone leaves a query without keys, which the device then handles unasked.
    pub fn blinds_a_query(&self) -> bool {
        let [_, _, queries, keys] = self.scores;
        self.after < 0 || self.before < queries as i64 - keys as i64
    }

    /// The keys in the window of any of `queries`.
    pub fn keys_for(&self, queries: &Range<usize>) -> Range<usize> {
        let clamp = |key: i64| key.clamp(0, self.scores[3] as i64) as usize;
        clamp(queries.start as i64 - self.before)..clamp(queries.end as i64 + self.after)
    }

    /// Faults on a mask that disagrees with the mode, where the device would give wrong numbers.
    pub fn load(&self) -> Result<LoadedMask<'_>> {
        // Folds, because they vectorise and early exits do not.
        let all_are =
            |flag: u8, flags: &[u8]| flags.iter().fold(0, |wrong, other| wrong | (other ^ flag)) == 0;
        let [_, _, queries, keys] = self.scores;
        let mut flags = Vec::new();
        match &self.source {
            Source::Nothing => {}
            Source::Triangle(mask) => {
                for (index, row) in mask.read_bytes()?.chunks(TRIANGLE_SIZE).enumerate() {
                    let is_causal = all_are(0, &row[..=index]) && all_are(1, &row[index + 1..]);
                    require!(is_causal, "row {index} of the mask is not 1 exactly where column > row");
                }
            }
            Source::Flags(mask) => {
                flags = mask.read_bytes()?;
                for (row, query) in flags.chunks(keys).zip((0..queries).cycle()) {
                    let window = self.keys_for(&(query..query + 1));
                    let agrees = all_are(1, &row[..window.start]) && all_are(1, &row[window.end..]);
                    require!(agrees, "the mask shows query {query} a key outside preTokens and nextTokens");
                }
            }
        }
        Ok(LoadedMask { mask: self, flags })
    }
}

pub struct LoadedMask<'a> {
    mask: &'a Mask,
    flags: Vec<u8>,
}

impl LoadedMask<'_> {
    /// Hides among one query's scores for `keys`. `head` counts through the whole batch.
    pub fn hide(&self, scores: &mut [f32], head: usize, query: usize, keys: &Range<usize>) {
        let [batch, heads, queries, all_keys] = self.mask.scores;
        if self.flags.is_empty() {
            let window = self.mask.keys_for(&(query..query + 1));
            let [start, end] =
                [window.start, window.end].map(|key| key.clamp(keys.start, keys.end) - keys.start);
            scores[..start].fill(HIDDEN);
            return scores[end..].fill(HIDDEN);
        }
        let heads_per_plane = batch * heads / (self.flags.len() / (queries * all_keys));
        let flags = &self.flags[(head / heads_per_plane * queries + query) * all_keys..][keys.clone()];
        for (score, &flag) in scores.iter_mut().zip(flags) {
            *score = if flag == 0 { *score } else { HIDDEN };
        }
    }
}
