//! Storage on an NVIDIA card, and the stream that candle queues its work on.

use std::{
    collections::{HashMap, hash_map::Entry},
    sync::{Arc, LazyLock},
    thread::{self, ThreadId},
};

use backfuse_cuda::{Gpu, Stream};
use backfuse_tensor::{Backend, Context, DType, Error, Result};
use candle_core::{
    CudaDevice, CudaStorage,
    cuda::{
        CudaStorageSlice,
        cudarc::driver::{CudaSlice, CudaStream, DevicePtr, DevicePtrMut, DriverError, sys::CUresult},
    },
};
use parking_lot::Mutex;

use super::Extent;

/// `CU_STREAM_PER_THREAD`, candle's default, which names another stream on each thread.
const PER_THREAD: usize = 2;

/// The card, the handle, and the thread if the handle depends on it.
type StreamKey = (usize, usize, Option<ThreadId>);

/// From this many on, those that nothing refers to are forgotten, since threads and devices may come and go.
const MOST_STREAMS: usize = 256;

/// A buffer from the library's pool, as in `Sequences`, refers to the stream that used it last.
static STREAMS: LazyLock<Mutex<HashMap<StreamKey, Borrowed>>> = LazyLock::new(Mutex::default);

struct Borrowed {
    stream: Arc<Stream>,
    _owner: Arc<CudaStream>,
}

pub fn context(device: &CudaDevice) -> Result<Context> {
    let owner = device.cuda_stream();
    let (ordinal, raw) = (owner.context().ordinal(), owner.cu_stream() as usize);
    let mut streams = STREAMS.lock();
    if streams.len() >= MOST_STREAMS {
        streams.retain(|_, known| Arc::strong_count(&known.stream) > 1);
    }
    let stream = match streams.entry((ordinal, raw, (raw == PER_THREAD).then(|| thread::current().id()))) {
        Entry::Occupied(known) => known.get().stream.clone(),
        Entry::Vacant(place) => {
            // SAFETY: candle uses the card's primary context, and the entry keeps the stream while it has a user.
            let stream = unsafe { Stream::borrowed(Gpu::get(ordinal)?, raw) };
            place.insert(Borrowed { stream, _owner: owner }).stream.clone()
        }
    };
    Ok(Context::new(Backend::Cuda(stream)))
}

pub fn allocate(device: &CudaDevice, len: usize, dtype: DType) -> Result<CudaStorage> {
    let stream = device.cuda_stream();
    // SAFETY: the memory is only ever read as numbers, for which any bits are valid.
    let slice = unsafe {
        match dtype {
            DType::Bf16 => stream.alloc(len).map(CudaStorageSlice::BF16),
            DType::F16 => stream.alloc(len).map(CudaStorageSlice::F16),
            _ => stream.alloc(len).map(CudaStorageSlice::F32),
        }
    };
    let explain = |error: DriverError| match error.0 {
        CUresult::CUDA_ERROR_OUT_OF_MEMORY => Error::OutOfMemory {
            device: format!("cuda:{}", stream.context().ordinal()),
            bytes: len.saturating_mul(dtype.size()),
        },
        _ => Error::Vendor { call: "cuMemAllocAsync", message: error.to_string() },
    };
    Ok(CudaStorage { slice: slice.map_err(explain)?, device: device.clone() })
}

// `device_ptr` waits for the slice's events, and records one when its guard is dropped.
pub fn reading(storage: &CudaStorage) -> Extent {
    fn extent<T>(slice: &CudaSlice<T>, stream: &CudaStream) -> Extent {
        Extent { address: slice.device_ptr(stream).0 as usize, bytes: slice.num_bytes() }
    }
    let stream = storage.device.cuda_stream();
    match &storage.slice {
        CudaStorageSlice::F32(slice) => extent(slice, &stream),
        CudaStorageSlice::BF16(slice) => extent(slice, &stream),
        CudaStorageSlice::F16(slice) => extent(slice, &stream),
        CudaStorageSlice::U32(slice) => extent(slice, &stream),
        CudaStorageSlice::I16(slice) => extent(slice, &stream),
        CudaStorageSlice::I32(slice) => extent(slice, &stream),
        CudaStorageSlice::I64(slice) => extent(slice, &stream),
        _ => Extent::default(),
    }
}

pub fn writing(storage: &mut CudaStorage) -> Extent {
    fn extent<T>(slice: &mut CudaSlice<T>, stream: &CudaStream) -> Extent {
        Extent { bytes: slice.num_bytes(), address: slice.device_ptr_mut(stream).0 as usize }
    }
    let stream = storage.device.cuda_stream();
    match &mut storage.slice {
        CudaStorageSlice::F32(slice) => extent(slice, &stream),
        CudaStorageSlice::BF16(slice) => extent(slice, &stream),
        CudaStorageSlice::F16(slice) => extent(slice, &stream),
        _ => reading(storage),
    }
}
