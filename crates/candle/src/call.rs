//! One call of an op, from its inputs to its gradients. All ops go through here.

use std::{
    cmp::Reverse,
    sync::{Arc, Weak},
};

use backfuse_tensor::{Context, Dims, Error};
use candle_core::{Device, Result, Tensor};
use parking_lot::Mutex;

use crate::{
    Array, Wrap, device,
    loan::{self, Loan},
    node::{self, Backward},
    results::Results,
};

/// An argument, with its name in errors.
#[derive(Clone, Copy)]
pub enum Input<'a> {
    /// It gets a gradient if it is tracked.
    Differentiable(&'static str, &'a Tensor),
    /// It never gets one, so a tracked one is refused.
    Constant(&'static str, &'a Tensor),
    /// The op adds into it.
    Written(&'static str, &'a Tensor),
}

impl<'a> Input<'a> {
    fn parts(self) -> (&'static str, &'a Tensor) {
        let (Input::Differentiable(name, tensor)
        | Input::Constant(name, tensor)
        | Input::Written(name, tensor)) = self;
        (name, tensor)
    }
}

/// What forward and backward share.
#[derive(Clone)]
pub struct Call {
    op: &'static str,
    device: Device,
    results: Arc<Results>,
    /// After forward, those that are left are the ones that the op has saved.
    loans: Arc<Mutex<Vec<Weak<Loan>>>>,
}

impl Call {
    /// Runs `body` on the inputs. `result_len` is the number of elements of its result, if that has the first
    /// input's dtype; it only spares a copy.
    pub fn forward<const N: usize, T>(
        op: &'static str,
        inputs: [Input<'_>; N],
        result_len: usize,
        body: impl FnOnce(&Context, &[Array; N]) -> backfuse_tensor::Result<T>,
    ) -> Result<(Call, T)> {
        let device = inputs[0].parts().1.device();
        let call = Call { op, device: device.clone(), results: Results::new(device), loans: Arc::default() };
        let ctx = call.context()?;
        ctx.check_faults().wrap()?;
        let arrays = inputs.iter().map(|&input| call.borrow(&ctx, input)).collect::<Result<Vec<_>>>()?;
        let arrays: [Array; N] = arrays.try_into().expect("one for each input");
        let wants_gradient =
            |input: &Input| matches!(input, Input::Differentiable(_, tensor) if tensor.track_op());
        let gradients = inputs.iter().zip(&arrays).filter(|(input, _)| wants_gradient(input));
        let sizes = gradients.map(|(_, array)| (array.numel(), array.dtype()));
        let sizes = [(result_len, arrays[0].dtype())].into_iter().chain(sizes);
        call.results.expect(sizes.filter(|(_, dtype)| dtype.is_float()).collect());
        let value = loan::hold(&call.loans(), || body(&ctx, &arrays)).wrap()?;
        Ok((call, value))
    }

    /// Gives candle a result of [`Call::forward`]. `backward` turns its gradient into those of the `parents`.
    pub fn output<const M: usize>(
        &self,
        result: Array,
        parents: [&Tensor; M],
        backward: impl Fn(&Context, &Array) -> backfuse_tensor::Result<[Option<Array>; M]> + Send + Sync + 'static,
    ) -> Result<Tensor> {
        let call = self.clone();
        self.output_with(
            result,
            &parents,
            Box::new(move |result, upstream| call.backward(result, upstream, &backward)),
        )
    }

    /// As [`Call::output`], with a backward on candle's own tensors.
    pub fn output_with(&self, result: Array, parents: &[&Tensor], backward: Backward) -> Result<Tensor> {
        let ctx = self.context()?;
        let result = self.hand_over(&ctx, result, parents, backward)?;
        if result.track_op() {
            let saved = self.loans();
            loan::hold(&saved, || saved.iter().try_for_each(|loan| loan.watch(&ctx))).wrap()?;
        }
        Ok(result)
    }

    fn backward<const M: usize>(
        &self,
        result: &Tensor,
        upstream: &Tensor,
        body: impl FnOnce(&Context, &Array) -> backfuse_tensor::Result<[Option<Array>; M]>,
    ) -> Result<[Option<Tensor>; 3]> {
        let (op, ctx) = (self.op, self.context()?);
        ctx.check_faults().wrap()?;
        let upstream = self.borrow(&ctx, Input::Differentiable("upstream", upstream))?;
        let loans = self.loans();
        let checked =
            || loans.iter().try_for_each(|loan| loan.check(&ctx)).and_then(|()| body(&ctx, &upstream));
        let mut tensors = [const { None }; 3];
        for (tensor, grad) in tensors.iter_mut().zip(loan::hold(&loans, checked).wrap()?) {
            // As a constant, the gradient would make a second derivative silently wrong.
            let refuse: Backward = Box::new(move |_, _| candle_core::bail!("{op} has no second derivative"));
            *tensor = grad.map(|grad| self.hand_over(&ctx, grad, &[result], refuse)).transpose()?;
        }
        Ok(tensors)
    }

    fn context(&self) -> Result<Context> {
        let ctx = device::context(self.op, &self.device).wrap()?;
        Ok(ctx.with_allocator(self.results.clone()))
    }

    fn borrow(&self, ctx: &Context, input: Input<'_>) -> Result<Array> {
        let (op, (name, tensor)) = (self.op, input.parts());
        if !tensor.device().same_device(&self.device) {
            let (got, expected) =
                (format_args!("on {:?}", tensor.device()), format_args!("{:?}", self.device));
            return Err(Error::argument(op, name, got, expected)).wrap();
        }
        if matches!(input, Input::Constant(..)) && tensor.track_op() && tensor.dtype().is_float() {
            return Err(Error::argument(op, name, "tracked", "it detached, since it gets no gradient"))
                .wrap();
        }
        self.lend(name, tensor, matches!(input, Input::Written(..)))?.array(ctx).wrap()
    }

    fn lend(&self, name: &'static str, tensor: &Tensor, is_written: bool) -> Result<Arc<Loan>> {
        let (loan, mut loans) = (Loan::new(self.op, name, tensor, is_written).wrap()?, self.loans.lock());
        loans.retain(|loan| loan.strong_count() > 0);
        loans.push(Arc::downgrade(&loan));
        Ok(loan)
    }

    fn loans(&self) -> Vec<Arc<Loan>> {
        self.loans.lock().iter().filter_map(Weak::upgrade).collect()
    }

    /// A node's result is contiguous, so it takes the array's axes in the order of memory, and is then permuted.
    fn hand_over(
        &self,
        ctx: &Context,
        array: Array,
        parents: &[&Tensor],
        backward: Backward,
    ) -> Result<Tensor> {
        if !array.is_contiguous() {
            let mut order = Dims::from_iter(0..array.rank());
            order.sort_by_key(|&axis| Reverse(array.strides()[axis]));
            let mut back = Vec::from_iter(0..array.rank());
            back.sort_by_key(|&axis| order[axis]);
            let (dense, axes) = (array.permute(&order).wrap()?, back.clone());
            if dense.is_contiguous() {
                let backward: Backward =
                    Box::new(move |result, upstream| backward(result, &upstream.permute(axes.as_slice())?));
                return self.hand_over(ctx, dense, parents, backward)?.permute(back);
            }
        }
        let (storage, block) = loan::hold(&self.loans(), || self.results.take(ctx, &array)).wrap()?;
        let tensor = node::attach(self.op, storage, array.shape(), parents, backward)?;
        let _ = block.loan.set(self.lend("result", &tensor, false)?);
        Ok(tensor)
    }
}
