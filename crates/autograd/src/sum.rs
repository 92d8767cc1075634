//! Adding up the gradients of a value that was used more than once.

use backfuse_elementwise::{accumulate, add, cast, full};
use backfuse_tensor::{Context, Result, Tensor};

use crate::graph::{AddInto, Form, Gradient};

/// The gradients that have reached one value during a backward.
#[derive(Default)]
pub struct Sum {
    dense: Option<Tensor>,
    /// Held until the sum is needed, by when there may be a buffer to add them into.
    sparse: Vec<AddInto>,
}

impl Sum {
    /// Writes only to a tensor that nothing else can read.
    #[inline(always)]
    pub fn add(&mut self, ctx: &Context, gradient: Gradient) -> Result<()> {
        match (gradient, &mut self.dense) {
            (Gradient::Zero, _) => {}
            (Gradient::AddInto(add_into), _) => self.sparse.push(add_into),
            (Gradient::Dense(addend), None) => self.dense = Some(addend),
            (Gradient::Dense(addend), Some(total)) if total.is_exclusive() => {
                accumulate(ctx, total, &addend)?
            }
            (Gradient::Dense(addend), Some(total)) if addend.is_exclusive() => {
                accumulate(ctx, &addend, total)?;
                *total = addend;
            }
            (Gradient::Dense(addend), Some(total)) => *total = add(ctx, total, &addend)?,
        }
        Ok(())
    }

    /// The total, or `None` if nothing arrived.
    #[inline]
    pub fn finish(self, ctx: &Context, form: &Form) -> Result<Option<Tensor>> {
        if self.sparse.is_empty() { Ok(self.dense) } else { self.finish_exclusive(ctx, form).map(Some) }
    }

    /// The total, in a tensor that nothing else can read.
    pub fn finish_exclusive(mut self, ctx: &Context, form: &Form) -> Result<Tensor> {
        let total = match self.dense.take() {
            Some(total) if total.is_exclusive() => total,
            Some(shared) => cast(ctx, &shared, form.dtype)?,
            None => full(ctx, &form.shape, form.dtype, 0.0)?,
        };
        self.add_to(ctx, &total).map(|()| total)
    }

    pub fn add_to(self, ctx: &Context, total: &Tensor) -> Result<()> {
        self.dense.iter().try_for_each(|dense| accumulate(ctx, total, dense))?;
        self.sparse.into_iter().try_for_each(|add_into| add_into(ctx, total))
    }
}
