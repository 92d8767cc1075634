//! What a caller chooses.

use backfuse_tensor::{Check, Result, Tensor};

use crate::Sequences;

/// Whether a query sees only the keys up to its own place, and where that place is. The two causal forms differ
/// only if there are more or fewer keys than queries.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Causal {
    /// It sees later keys too. For a [`Window`], the place of query `i` is key `i`.
    #[default]
    No,
    /// Query `i` sees keys up to `i`, as with PyTorch's `is_causal`.
    TopLeft,
    /// The last query sees the last key, as in FlashAttention and cached decoding.
    BottomRight,
}

/// How far a query sees from its own place, which it always sees. `usize::MAX` sets no limit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Window {
    /// Earlier keys. transformers' `sliding_window` is one more than this.
    pub before: usize,
    /// Later keys, of which a causal query sees none.
    pub after: usize,
}

/// Zeroes probabilities at random, and scales up the rest. Which ones depends only on the seed and their
/// places, and is the same on every device.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Dropout {
    /// The share that is zeroed: at least 0, and below 1.
    pub probability: f32,
    /// Give each layer and step another.
    pub seed: u64,
}

/// The options of attention. A query that sees no key gives zeros.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Options {
    /// Whether later keys are hidden.
    pub causal: Causal,
    /// Multiplies the scores. The default is `1 / sqrt(size)`.
    pub scale: Option<f32>,
    /// Hides distant keys.
    pub window: Option<Window>,
    /// Replaces each scaled score by `softcap * tanh(score / softcap)`, before a mask is added.
    pub softcap: Option<f32>,
    /// Applied after the softmax.
    pub dropout: Option<Dropout>,
    /// Makes backward repeat bit for bit, as `Device::set_deterministic` does for every call. An NPU has only that
    /// switch, which this turns on.
    pub deterministic: bool,
}

/// The tensors that say which keys a query sees. Each hides keys on top of what the [`Options`] hide.
#[derive(Clone, Copy, Default)]
pub struct Masking<'a> {
    /// Broadcasts to `[batch, heads, queries, keys]`. A bool mask is true where a query attends; a float one is
    /// added to the scores, and gets no gradient.
    pub mask: Option<&'a Tensor>,
    /// Splits a batch of one into sequences, within each of which the options apply.
    pub sequences: Option<&'a Sequences>,
    /// One i64 that is added to dropout's seed when the op runs, so that each replay of a CUDA graph can differ.
    pub seed_offset: Option<&'a Tensor>,
}

impl Options {
    /// What the scores of heads of `size` are multiplied by.
    pub(crate) fn scale_for(&self, size: usize) -> f32 {
        self.scale.unwrap_or((size.max(1) as f64).sqrt().recip() as f32)
    }

    pub(crate) fn check(&self, check: &Check) -> Result<()> {
        let require = |name, value: Option<f32>, holds: fn(f32) -> bool, expected| {
            value.map_or(Ok(()), |value| check.option(holds(value), name, value, expected))
        };
        let probability = self.dropout.map(|dropout| dropout.probability);
        require("scale", self.scale, f32::is_finite, "a finite number")?;
        require("softcap", self.softcap, |cap| (1e-30..=1e30).contains(&cap), "a number from 1e-30 to 1e30")?;
        require("dropout", probability, |share| (0.0..1.0).contains(&share), "a probability below 1")
    }
}
