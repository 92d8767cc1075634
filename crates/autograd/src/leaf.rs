//! Where a trainable tensor's gradients end up.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use backfuse_elementwise::{cast, discard_if_faulted, fill};
use backfuse_tensor::{Context, Result, Tensor};
use parking_lot::Mutex;

use crate::{graph::Form, sum::Sum};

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
