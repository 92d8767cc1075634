use backfuse_tensor::{Check, DType, Result, Scalar};

/// Where RMSNorm rounds to the input's dtype before its final result. Sums are always in f32.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Casting {
    /// Before the weight is applied, as Llama, Mistral and Qwen2 and 3 do.
    #[default]
    Llama,
    /// Nowhere, as Gemma, Qwen3.5, OLMo 2 and GPT-OSS do.
    Gemma,
    /// In `eps`, `offset` and each row's factor, as a model that never widens does.
    None,
}

/// The options of a norm.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Options {
    /// Added to the mean square. The default is 1e-6.
    pub eps: f32,
    /// Added to the weight, for models whose weights start at 0. Without a weight it has no effect.
    pub offset: f32,
    /// Where it rounds. LayerNorm rounds only its result, whatever this says.
    pub casting: Casting,
}

impl Default for Options {
    fn default() -> Self {
        Options { eps: 1e-6, offset: 0.0, casting: Casting::Llama }
    }
}

impl Options {
    /// The norm of Gemma 1 to 3, Qwen3-Next and Qwen3.5.
    pub const GEMMA: Options = Options { eps: 1e-6, offset: 1.0, casting: Casting::Gemma };

    #[doc(hidden)]
    pub fn check(&self, check: &Check) -> Result<()> {
        Scalar::Host(self.eps).check(check, "eps")?;
        check.option(self.offset.is_finite(), "offset", self.offset, "a finite number")
    }
}

/// Which norm a kernel computes. Device code knows a kind by its discriminant.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// RMSNorm.
    Rms,
    /// RMSNorm of a sum.
    AddRms,
    /// RMSNorm times the SiLU of a gate.
    GatedRms,
    /// LayerNorm.
    Layer,
}

impl Kind {
    /// Every kind, by its discriminant.
    pub const ALL: [Kind; 4] = [Kind::Rms, Kind::AddRms, Kind::GatedRms, Kind::Layer];
}

/// The options as kernels and the reference apply them.
#[derive(Clone, Copy, Debug)]
pub struct Formula {
    /// Which norm.
    pub kind: Kind,
    /// Rounded as `casting` says.
    pub eps: f32,
    /// An absent weight counts as 0, so this is then 1.
    pub offset: f32,
    /// Where it rounds.
    pub casting: Casting,
    /// Of the input and the output.
    pub dtype: DType,
    /// Whether a gated norm rounds before it applies the gate. PyTorch's type promotion spares a weight of
    /// another dtype that.
    pub rounds_ungated: bool,
}

impl Formula {
    /// For an input of `dtype`, and a weight of the given dtype or none.
    pub fn new(kind: Kind, options: Options, dtype: DType, weight: Option<DType>) -> Formula {
        let casting = if kind == Kind::Layer { Casting::Gemma } else { options.casting };
        let narrowed = |value| if casting == Casting::None { dtype.round(value) } else { value };
        Formula {
            kind,
            eps: narrowed(options.eps),
            offset: if weight.is_some() { narrowed(options.offset) } else { 1.0 },
            casting,
            dtype,
            rounds_ungated: kind == Kind::GatedRms && weight.is_none_or(|weight| weight == dtype),
        }
    }
}
