use backfuse_tensor::{Check, Result};

/// What is applied to the gate. Each is `x * sigmoid(z)` for some `z`.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Activation {
    /// `z` is `x`.
    #[default]
    Silu,
    /// `z` is `x` times this.
    Swish(f32),
    /// GELU in its tanh form.
    GeluTanh,
}

/// The options of `activation(gate_multiplier * gate) * (up + up_offset) * down_multiplier`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Options {
    /// What is applied to the gate.
    pub activation: Activation,
    /// The default is 1.
    pub gate_multiplier: f32,
    /// The default is 1.
    pub down_multiplier: f32,
    /// Holds the multiplied gate below this, and `up` within it on both sides. A value beyond it gets no
    /// gradient; one on it does.
    pub limit: Option<f32>,
    /// Added to `up`, after the limit.
    pub up_offset: f32,
}

impl Default for Options {
    fn default() -> Self {
        Options::SWIGLU
    }
}

impl Options {
    /// `silu(gate) * up`.
    pub const SWIGLU: Options = Options {
        activation: Activation::Silu,
        gate_multiplier: 1.0,
        down_multiplier: 1.0,
        limit: None,
        up_offset: 0.0,
    };
    /// As in Gemma.
    pub const GEGLU: Options = Options { activation: Activation::GeluTanh, ..Options::SWIGLU };
    /// As in GPT-OSS, whose input is [interleaved](crate::Input::Interleaved).
    pub const GPT_OSS: Options =
        Options { activation: Activation::Swish(1.702), limit: Some(7.0), up_offset: 1.0, ..Options::SWIGLU };
    /// As in DeepSeek-V4.
    pub const DEEPSEEK_V4: Options = Options { limit: Some(10.0), ..Options::SWIGLU };

    pub(crate) fn check(&self, check: &Check) -> Result<()> {
        let numbers = [
            ("activation", self.coefficients()[0]),
            ("gate_multiplier", self.gate_multiplier),
            ("down_multiplier", self.down_multiplier),
            ("up_offset", self.up_offset),
        ];
        numbers
            .into_iter()
            .try_for_each(|(name, value)| check.option(value.is_finite(), name, value, "a finite number"))?;
        self.limit.map_or(Ok(()), |limit| check.option(limit > 0.0, "limit", limit, "a number above 0"))
    }

    /// Of `x` and `x³` in `z`. For GELU, (1 + tanh u) / 2 is sigmoid(2u).
    pub(crate) fn coefficients(&self) -> [f32; 2] {
        let twice_kappa = (8.0 / std::f64::consts::PI).sqrt();
        match self.activation {
            Activation::Silu => [1.0, 0.0],
            Activation::Swish(slope) => [slope, 0.0],
            Activation::GeluTanh => [twice_kappa as f32, (twice_kappa * 0.044715) as f32],
        }
    }

    /// Whether kernels can leave out everything but `silu(gate) * up`.
    pub(crate) fn is_plain(&self) -> bool {
        *self == Options::SWIGLU
    }
}
