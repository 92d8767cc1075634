use backfuse_elementwise::Reduction;
use backfuse_shard::Sharding;
use backfuse_tensor::{Check, DType, Result, Scalar, Tensor};

/// The options of cross entropy.
#[derive(Clone, Debug)]
pub struct Options {
    /// Tokens with this target have loss 0 and no gradient. The default is -100.
    pub ignore_index: i64,
    /// How the tokens' losses are combined. A mean divides by the number of kept tokens, or by the weights of
    /// their classes, and is 0 if that is 0.
    pub reduction: Reduction,
    /// A weight for each class, in any float dtype. It gets no gradient.
    pub weight: Option<Tensor>,
    /// The share of each label, from 0 to 1, that is spread evenly over all classes.
    pub label_smoothing: f32,
    /// Adds the z-loss: this times the square of the logits' log-sum-exp.
    pub lse_square_scale: f32,
    /// Replaces each logit by `softcap * tanh(logit / softcap)`.
    pub softcap: Option<f32>,
    /// The class axis; a negative one counts from the end. The default is -1.
    pub axis: isize,
    /// Turn this off if the input is probabilities and not logits.
    pub use_softmax: bool,
    /// f32, or by default the logits' dtype. The z-loss and the softmax have it too.
    pub loss_dtype: Option<DType>,
    /// Divides each token's loss, in place of what `Mean` divides by. For gradient accumulation, give
    /// the number of tokens in all micro-batches.
    pub divisor: Option<Scalar>,
    /// Lets backward use up what forward saved. A second backward is then refused.
    pub in_place: bool,
    /// Gives up the logits' memory, so that the gradient can live there.
    pub overwrite_logits: bool,
    /// How the inputs are split over ranks. Targets and `weight` still cover all the classes.
    pub sharding: Option<Sharding>,
}

impl Default for Options {
    fn default() -> Self {
        Options {
            ignore_index: -100,
            reduction: Reduction::Mean,
            weight: None,
            label_smoothing: 0.0,
            lse_square_scale: 0.0,
            softcap: None,
            axis: -1,
            use_softmax: true,
            loss_dtype: None,
            divisor: None,
            in_place: false,
            overwrite_logits: false,
            sharding: None,
        }
    }
}

/// Which [`Extras`] to compute.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Returns {
    /// Asks for [`Extras::z_loss`].
    pub z_loss: bool,
    /// Asks for [`Extras::token_accuracy`].
    pub token_accuracy: bool,
    /// Asks for [`Extras::predicted_tokens`].
    pub predicted_tokens: bool,
    /// Asks for [`Extras::softmax`].
    pub softmax: bool,
}

/// What the loss's pass can give besides. None has a gradient.
#[derive(Clone, Debug, Default)]
pub struct Extras {
    /// The part of the loss that is z-loss, reduced as the loss is.
    pub z_loss: Option<Tensor>,
    /// In f32, the share of kept tokens whose target was predicted; 0 or 1 for each token if unreduced.
    pub token_accuracy: Option<Tensor>,
    /// In i64, each token's likeliest class: the lowest on a tie, and -1 if the token is ignored.
    pub predicted_tokens: Option<Tensor>,
    /// In the shape of the logits.
    pub softmax: Option<Tensor>,
}

impl Options {
    pub(crate) fn check(&self, check: &Check, returns: Returns, logits: DType, soft: bool) -> Result<()> {
        let Options { label_smoothing: smoothing, lse_square_scale: z_scale, softcap, .. } = *self;
        let dtype = self.loss_dtype.unwrap_or(logits);
        check.option(
            dtype == DType::F32 || dtype == logits,
            "loss_dtype",
            dtype,
            "f32 or the logits' dtype",
        )?;
        check.option(
            (0.0..=1.0).contains(&smoothing),
            "label_smoothing",
            smoothing,
            "a number from 0 to 1",
        )?;
        Scalar::Host(z_scale).check(check, "lse_square_scale")?;
        if let Some(cap) = softcap {
            check.option((1e-30..=1e30).contains(&cap), "softcap", cap, "a number from 1e-30 to 1e30")?;
        }
        self.weight.iter().try_for_each(|weight| check.float("weight", weight))?;
        self.divisor.iter().try_for_each(|divisor| divisor.check(check, "divisor"))?;
        let needs_logits = z_scale > 0.0 || softcap.is_some() || returns.softmax;
        let expected = "it on, with a z-loss, a softcap or the softmax";
        check.option(self.use_softmax || !needs_logits, "use_softmax", "off", expected)?;
        check.option(!(soft && returns.token_accuracy), "token_accuracy", "asked for", "hard labels with it")
    }
}
