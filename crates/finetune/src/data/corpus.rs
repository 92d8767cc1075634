//! Token ids in rows, and the batches made of them.

use std::{ops::Range, sync::Arc};

use anyhow::{Result, ensure};
use rand::{SeedableRng, seq::SliceRandom};
use rand_pcg::Pcg64Mcg;
use xxhash_rust::xxh3::Xxh3;

use super::packing::pack;

/// The target that cross entropy ignores by default.
const IGNORED: i32 = -100;

/// Token ids in rows of one length: the windows of a text, or packed examples.
pub struct Corpus {
    /// A token that is read but not predicted is stored as `!id`, so the loss's mask takes no memory.
    ids: Arc<Vec<i32>>,
    /// Where the inputs of each row's sequences lie in `ids`. The targets lie one further on.
    rows: Vec<Vec<Range<usize>>>,
    window: usize,
    is_packed: bool,
}

/// Rows side by side.
pub struct Batch {
    /// Rows, and tokens in each.
    pub shape: [usize; 2],
    /// What the model reads.
    pub inputs: Vec<i32>,
    /// The token after each input, or -100 where none is predicted.
    pub targets: Vec<i32>,
    /// The lengths of packed sequences, which lie end to end from the first token on, across the rows. Padding
    /// follows the last. `None` if each row is one sequence.
    pub lengths: Option<Vec<usize>>,
}

impl Batch {
    /// The number of tokens that are predicted.
    pub fn tokens(&self) -> usize {
        self.targets.iter().filter(|&&target| target != IGNORED).count()
    }
}

impl Corpus {
    /// A text's ids in windows of at most `window` tokens, in which each token but the first is predicted once.
    pub fn new(ids: Vec<i32>, window: usize) -> Result<Corpus> {
        ensure!(ids.len() >= 2, "the text has {} tokens, and at least 2 are needed", ids.len());
        let (inputs, window) = (ids.len() - 1, window.clamp(1, ids.len() - 1));
        let row = |start: usize| Vec::from([start..inputs.min(start + window); 1]);
        let rows = (0..inputs).step_by(window).map(row).collect();
        Ok(Corpus { ids: ids.into(), rows, window, is_packed: false })
    }

    /// Packs `sequences` of at most `window` inputs. They say where in `ids` each example's inputs lie.
    pub(super) fn packed(ids: Vec<i32>, sequences: &[Range<usize>], window: usize) -> Corpus {
        let window = window.min(sequences.iter().map(Range::len).sum());
        Corpus { ids: ids.into(), rows: pack(sequences, window), window, is_packed: true }
    }

    /// The number of rows.
    pub fn rows(&self) -> usize {
        self.rows.len()
    }

    /// The rows with these numbers.
    pub fn batch(&self, rows: impl Iterator<Item = usize>) -> Batch {
        let (mut count, mut inputs, mut targets, mut lengths) = (0, Vec::new(), Vec::new(), Vec::new());
        for sequence in rows.inspect(|_| count += 1).flat_map(|row| self.rows[row].iter().cloned()) {
            let ids = &self.ids[sequence.start..=sequence.end];
            inputs.extend(ids[..sequence.len()].iter().map(|&id| id.max(!id)));
            targets.extend(ids[1..].iter().map(|&id| if id < 0 { IGNORED } else { id }));
            lengths.push(sequence.len());
            if !self.is_packed {
                inputs.resize(lengths.len() * self.window, 0);
                targets.resize(inputs.len(), IGNORED);
            }
        }
        inputs.resize(count * self.window, 0);
        targets.resize(inputs.len(), IGNORED);
        Batch { shape: [count, self.window], inputs, targets, lengths: self.is_packed.then_some(lengths) }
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

    /// A hash of all that the batches hold, which is the same in every build.
    pub fn fingerprint(&self) -> u64 {
        let (mut hash, mut bytes) = (Xxh3::new(), Vec::new());
        for row in 0..self.rows() {
            let Batch { inputs, targets, lengths, .. } = self.batch(row..row + 1);
            let sizes = lengths.into_iter().flatten().chain([self.window]).map(|size| size as i32);
            bytes.clear();
            bytes.extend(sizes.chain(inputs).chain(targets).flat_map(i32::to_le_bytes));
            hash.update(&bytes);
        }
        hash.digest()
    }

    /// The rows to train on, and `fraction` of the rows, at least one, to hold out. These are spread evenly,
    /// so that they stand for all of a sorted file.
    pub fn hold_out(self, fraction: f64) -> Result<(Corpus, Corpus)> {
        ensure!(
            fraction > 0.0 && fraction < 1.0,
            "the share to hold out is {fraction}, expected between 0 and 1"
        );
        let all = self.rows();
        let count = ((all as f64 * fraction).round() as usize).max(1);
        ensure!(count < all, "holding out {count} of the data's {all} rows leaves none to train on");
        let (mut kept, mut held) = (Vec::new(), Vec::new());
        for (index, row) in self.rows.into_iter().enumerate() {
            let is_held = (index + 1) * count / all > held.len();
            if is_held { held.push(row) } else { kept.push(row) }
        }
        Ok((Corpus { ids: self.ids.clone(), rows: kept, ..self }, Corpus { rows: held, ..self }))
    }
}
