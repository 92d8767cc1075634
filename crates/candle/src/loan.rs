//! candle's tensors, lent to the library without a copy.

use std::sync::{Arc, OnceLock};

use backfuse_tensor::{Context, DType, Error, ForeignMemory, Layout, Result};
use candle_core::{Storage, StorageMutRef, StorageRef, Tensor};
use parking_lot::RwLock;

use crate::{
    Array,
    device::{self, Extent},
    watch::Samples,
};

/// Keeps a tensor's memory alive for the arrays over it, and so lives on if an op saves one for backward.
pub struct Loan {
    op: &'static str,
    argument: &'static str,
    /// Detached, so that a node can hold its own result without a cycle.
    tensor: Tensor,
    dtype: DType,
    extent: Extent,
    is_written: bool,
    samples: OnceLock<Samples>,
}

impl Loan {
    pub fn new(
        op: &'static str,
        argument: &'static str,
        tensor: &Tensor,
        is_written: bool,
    ) -> Result<Arc<Loan>> {
        let dtype = match tensor.dtype() {
            candle_core::DType::F32 => DType::F32,
            candle_core::DType::BF16 => DType::Bf16,
            candle_core::DType::F16 => DType::F16,
            candle_core::DType::I16 => DType::I16,
            // No op has 2^31 classes or rows, so an index that turns negative was out of range anyway.
            candle_core::DType::U32 | candle_core::DType::I32 => DType::I32,
            candle_core::DType::I64 => DType::I64,
            other => {
                let expected = "f32, bf16 or f16, or u32, i32 or i64 for indices";
                return Err(Error::argument(op, argument, other.as_str(), expected));
            }
        };
        let (extent, tensor) = (device::reading(&lock_of(tensor).read_recursive()), tensor.detach());
        Ok(Arc::new(Loan { op, argument, tensor, dtype, extent, is_written, samples: OnceLock::new() }))
    }

    /// The tensor as an array, which may be used only within [`hold`].
    pub fn array(self: &Arc<Loan>, ctx: &Context) -> Result<Array> {
        let (Extent { address, bytes }, layout) = (self.extent, self.tensor.layout());
        // SAFETY: the loan keeps the storage alive, and `hold` keeps candle's writers out and checks that none has
        // moved the memory. A card frees it in the order of the stream that the ops run on. The options with which
        // an op would write an input are never passed on.
        let memory = unsafe { ForeignMemory::new(ctx.device(), address, bytes, self.clone()) };
        let layout = Layout::strided(layout.dims(), layout.stride(), layout.start_offset())?;
        Array::from_foreign(memory, layout, self.dtype)
    }

    /// From now on, [`Loan::check`] looks for changes.
    pub fn watch(self: &Arc<Loan>, ctx: &Context) -> Result<()> {
        if !self.is_written && self.samples.get().is_none() {
            let _ = self.samples.set(Samples::take(ctx, &self.array(ctx)?)?);
        }
        Ok(())
    }

    /// Fails if the tensor is seen to have changed. On a card, the error comes later.
    pub fn check(self: &Arc<Loan>, ctx: &Context) -> Result<()> {
        match self.samples.get() {
            Some(samples) if !samples.agree(ctx, &self.array(ctx)?)? => Err(self.changed()),
            _ => Ok(()),
        }
    }

    fn changed(&self) -> Error {
        Error::argument(self.op, self.argument, "changed since forward", crate::watch::EXPECTED)
    }
}

/// Runs `body` while no other thread can write the loans' tensors, or read one that is written.
pub fn hold<T>(loans: &[Arc<Loan>], body: impl FnOnce() -> Result<T>) -> Result<T> {
    let mut locks = Vec::from_iter(loans.iter().map(|loan| (lock_of(&loan.tensor), loan)));
    // The order in which candle takes several.
    locks.sort_by_key(|&(lock, loan)| (std::ptr::from_ref(lock), !loan.is_written));
    if let Some(pair) =
        locks.windows(2).find(|pair| pair[0].1.is_written && std::ptr::eq(pair[0].0, pair[1].0))
    {
        let (written, got) = (pair[0].1, format_args!("in the storage of `{}`", pair[1].1.argument));
        return Err(Error::argument(written.op, written.argument, got, "a storage of its own"));
    }
    let mut guards = Vec::with_capacity(locks.len());
    for (lock, loan) in locks {
        // Recursive, since two inputs may be views of one storage.
        let mut guard =
            if loan.is_written { Guard::Write(lock.write()) } else { Guard::Read(lock.read_recursive()) };
        // An in-place op may have replaced the memory altogether.
        if guard.touch() != loan.extent {
            return Err(loan.changed());
        }
        guards.push(guard);
    }
    let result = body();
    for guard in &mut guards {
        guard.touch();
    }
    result
}

enum Guard<'a> {
    Read(StorageRef<'a>),
    Write(StorageMutRef<'a>),
}

impl Guard<'_> {
    fn touch(&mut self) -> Extent {
        match self {
            Guard::Read(storage) => device::reading(storage),
            Guard::Write(storage) => device::writing(storage),
        }
    }
}

/// Takes the lock for a moment, so call it while holding none.
fn lock_of(tensor: &Tensor) -> &RwLock<Storage> {
    StorageRef::rwlock(&tensor.storage_and_layout().0)
}
