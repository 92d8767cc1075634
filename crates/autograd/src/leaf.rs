//! Adding up gradients, and where those of leaves end up.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use backfuse_elementwise::{accumulate, add, cast, discard_if_faulted, fill, full};
use backfuse_tensor::{Context, Result, Tensor};
use parking_lot::Mutex;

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

    fn finish_exclusive(mut self, ctx: &Context, form: &Form) -> Result<Tensor> {
        let total = match self.dense.take() {
            Some(total) if total.is_exclusive() => total,
            Some(shared) => cast(ctx, &shared, form.dtype)?,
            None => full(ctx, &form.shape, form.dtype, 0.0)?,
        };
        self.add_to(ctx, &total).map(|()| total)
    }

    fn add_to(self, ctx: &Context, total: &Tensor) -> Result<()> {
        self.dense.iter().try_for_each(|dense| accumulate(ctx, total, dense))?;
        self.sparse.into_iter().try_for_each(|add_into| add_into(ctx, total))
    }
}

/// The gradient of a trainable tensor.
#[derive(Default)]
pub struct Leaf {
    grad: Mutex<Option<Tensor>>,
    /// Whether `grad` is the caller's buffer, to be written in place whoever else holds it. Set under the lock.
    is_main: AtomicBool,
}

impl Leaf {
    pub fn grad(&self) -> Option<Tensor> {
        self.grad.lock().clone()
    }

    pub fn set_main_grad(&self, buffer: Tensor) {
        let mut grad = self.grad.lock();
        *grad = Some(buffer);
        self.is_main.store(true, Relaxed);
    }

    #[inline]
    pub fn has_main_grad(&self) -> bool {
        self.is_main.load(Relaxed)
    }

    pub fn zero_grad(&self) -> Result<()> {
        match &mut *self.grad.lock() {
            Some(main) if self.has_main_grad() => fill(&Context::current(main.device())?, main, 0.0)?,
            grad => *grad = None,
        }
        Ok(())
    }

    pub fn receive(&self, ctx: &Context, form: &Form, sum: Sum) -> Result<()> {
        let grad = &mut *self.grad.lock();
        let Some(total) = grad else {
            let first = sum.finish_exclusive(ctx, form)?;
            discard_if_faulted(ctx, &first)?;
            *grad = Some(first);
            return Ok(());
        };
        if !self.has_main_grad() && !total.is_exclusive() {
            // The caller still holds the earlier gradient, which must not change under them.
            *total = cast(ctx, total, form.dtype)?;
        }
        sum.add_to(ctx, total)
    }
}
