use backfuse_tensor::{Check, DType, Result, Scalar};

/// How the rows' losses are combined.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Reduction {
    /// Their sum over the number of rows that are not ignored; 0 if there are none.
    #[default]
    Mean,
    /// Their sum.
    Sum,
    /// Not at all: one loss a row.
    None,
}

/// The options of cross entropy.
#[derive(Clone, Debug)]
pub struct Options {
    /// Rows with this target have loss 0 and no gradient. The default is -100.
    pub ignore_index: i64,
    /// How the rows' losses are combined.
    pub reduction: Reduction,
    /// f32, or by default the logits' dtype.
    pub loss_dtype: Option<DType>,
    /// Divides each row's loss, in place of the count that `Mean` uses. For gradient accumulation, give
    /// the number of tokens in all micro-batches.
    pub divisor: Option<Scalar>,
    /// Lets backward use up what forward saved. A second backward is then refused.
    pub in_place: bool,
    /// Gives up the logits' memory, so that the gradient can live there.
    pub overwrite_logits: bool,
}

impl Default for Options {
    fn default() -> Self {
        Options {
            ignore_index: -100,
            reduction: Reduction::Mean,
            loss_dtype: None,
            divisor: None,
            in_place: false,
            overwrite_logits: false,
        }
    }
}

impl Options {
    /// Returns the loss's dtype.
    pub(crate) fn check(&self, check: &Check, logits: DType) -> Result<DType> {
        let dtype = self.loss_dtype.unwrap_or(logits);
        check.option(
            dtype == DType::F32 || dtype == logits,
            "loss_dtype",
            dtype,
            "f32 or the logits' dtype",
        )?;
        self.divisor.iter().try_for_each(|divisor| divisor.check(check, "divisor"))?;
        Ok(dtype)
    }
}
