//! Memory for an op's results, in the storage types that candle can take over.
//!
//! An allocator is not told what is a result. A request with the size and dtype of an expected one is taken for
//! it, and any other for scratch. A wrong guess costs a copy or a slower buffer, never a wrong value.

use std::sync::{Arc, OnceLock, Weak};

use backfuse_elementwise::copy;
use backfuse_tensor::{Allocator, Backend, Context, DType, ForeignMemory, Layout, Result};
use candle_core::{Device, Storage};
use parking_lot::Mutex;

use crate::{
    Array,
    device::{self, Extent},
    loan::Loan,
};

/// What the library asks of host memory, and what `malloc` gives a block of at least this size.
const HOST_ALIGNMENT: usize = 16;

/// The allocator of one call's forward and backward.
pub struct Results {
    device: Device,
    /// Numbers of elements.
    expected: OnceLock<Vec<(usize, DType)>>,
    blocks: Mutex<Vec<Weak<Block>>>,
}

/// The owner of the arrays over one storage.
pub struct Block {
    address: usize,
    len: usize,
    dtype: DType,
    /// Until candle takes it.
    storage: Mutex<Option<Storage>>,
    /// From then on, for an op that has saved its result.
    pub loan: OnceLock<Arc<Loan>>,
}

impl Results {
    pub fn new(device: &Device) -> Arc<Results> {
        Arc::new(Results { device: device.clone(), expected: OnceLock::new(), blocks: Mutex::default() })
    }

    /// Names the number of elements and the dtype of each result that may come.
    pub fn expect(&self, results: Vec<(usize, DType)>) {
        self.expected.get_or_init(|| results);
    }

    /// The storage of a contiguous array, or else that of a copy. The block must be given a loan of it before an
    /// array over it is used again.
    pub fn take(&self, ctx: &Context, array: &Array) -> Result<(Storage, Arc<Block>)> {
        let address = match ctx.backend() {
            Backend::Cuda(stream) => array.address(stream)? as usize,
            _ => array.read()?.bytes().as_ptr().addr(),
        };
        let key = array.is_contiguous().then(|| (address, array.numel(), array.dtype()));
        let is_it = |block: &Arc<Block>| Some((block.address, block.len, block.dtype)) == key;
        let found = self.blocks.lock().iter().filter_map(Weak::upgrade).find(is_it);
        if let Some((storage, block)) = found.and_then(|block| Some((block.take()?, block))) {
            return Ok((storage, block));
        }
        let (block, memory) = self.block(ctx.device(), array.numel(), array.dtype())?;
        copy(ctx, &Array::from_foreign(memory, Layout::contiguous(array.shape())?, array.dtype())?, array)?;
        Ok((block.take().expect("it is new"), block))
    }

    fn block(
        &self,
        place: backfuse_tensor::Device,
        len: usize,
        dtype: DType,
    ) -> Result<(Arc<Block>, ForeignMemory)> {
        // A card has no empty allocations.
        let mut storage = device::allocate(&self.device, len.max(1), dtype)?;
        let Extent { address, bytes } = device::writing(&mut storage);
        let block = Arc::new(Block {
            address,
            len,
            dtype,
            storage: Mutex::new(Some(storage)),
            loan: OnceLock::new(),
        });
        // SAFETY: the memory is new, and the block holds its storage, and later a loan of it. A card frees it in
        // the order of the stream that the ops run on.
        Ok((block.clone(), unsafe { ForeignMemory::new(place, address, bytes, block) }))
    }
}

impl Allocator for Results {
    fn allocate_for(
        &self,
        place: backfuse_tensor::Device,
        shape: &[usize],
        dtype: DType,
    ) -> Result<ForeignMemory> {
        let len = Layout::count(shape)?;
        if self.expected.get().is_some_and(|expected| expected.contains(&(len, dtype))) {
            let (block, memory) = self.block(place, len, dtype)?;
            if block.address.is_multiple_of(HOST_ALIGNMENT) {
                let mut blocks = self.blocks.lock();
                blocks.retain(|block| block.strong_count() > 0);
                blocks.push(Arc::downgrade(&block));
                return Ok(memory);
            }
        }
        self.allocate(place, (len * dtype.size()).max(1))
    }

    fn allocate(&self, place: backfuse_tensor::Device, bytes: usize) -> Result<ForeignMemory> {
        if !self.device.is_cpu() {
            // From candle's pool too, so that two pools do not compete for the card.
            return self.block(place, bytes.div_ceil(4), DType::F32).map(|(_, memory)| memory);
        }
        // A smaller buffer would keep its bytes in itself, and they would move with it.
        let buffer = backfuse_cpu::Buffer::new(bytes.max(64))?;
        // SAFETY: the buffer is initialised, and nothing else has it.
        Ok(unsafe { ForeignMemory::new(place, buffer.as_ptr().expose_provenance(), bytes, buffer) })
    }
}

impl Block {
    fn take(&self) -> Option<Storage> {
        let mut storage = self.storage.lock().take()?;
        // Other streams must wait for the kernels that have written it.
        device::writing(&mut storage);
        Some(storage)
    }
}
