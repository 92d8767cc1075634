//! One card: its context, its limits and what is shared by all its streams.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering},
};

use backfuse_core::{
    Error, Result,
    pool::{Pool, Usage},
};
use cudarc::driver::{DriverError, result, sys, sys::CUdevice_attribute as Attribute};
use once_cell::sync::OnceCell;

use crate::{Stream, blas::Blas, buffer::Block, fault::FaultRecord, libraries, modules::Functions};

/// The oldest architecture with bf16 tensor cores and asynchronous copies.
const OLDEST_ARCH: u32 = 80;

/// CUDA 12.0, as drivers number it. `cudarc` would panic at the first call that an older one lacks.
const OLDEST_DRIVER: i32 = 12_000;

/// What launch plans need to know of a card.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Specs {
    /// The compute capability times ten: 80 for an A100, 90 for an H100.
    pub arch: u32,
    /// Streaming multiprocessors.
    pub processors: usize,
    /// The most shared memory that one block can have, in bytes.
    pub shared_memory: usize,
    /// Whether blocks may form clusters.
    pub clusters: bool,
    /// Whether Hopper's warpgroup matrix instructions may be used.
    pub wgmma: bool,
}

impl Specs {
    /// The least that any supported card offers.
    pub const PORTABLE: Specs =
        Specs { arch: OLDEST_ARCH, processors: 1, shared_memory: 99 << 10, clusters: false, wgmma: false };
    /// An H100, for plans made without a card.
    pub const H100: Specs =
        Specs { arch: 90, processors: 132, shared_memory: 227 << 10, clusters: true, wgmma: true };
}

/// A card, opened once for the life of the process. It uses the primary context, as PyTorch does.
pub struct Gpu {
    ordinal: usize,
    name: String,
    specs: Specs,
    context: sys::CUcontext,
    default_stream: OnceCell<Arc<Stream>>,
    deterministic: AtomicBool,
    pub(crate) fault_record: FaultRecord,
    pub(crate) pool: Pool<Block>,
    pub(crate) functions: Functions,
    pub(crate) blas: OnceCell<Blas>,
}

// SAFETY: the driver API is thread-safe, and every entry point binds the context first.
unsafe impl Send for Gpu {}
// SAFETY: as above.
unsafe impl Sync for Gpu {}

/// The number of NVIDIA cards: 0 without a driver, and an error if the driver is there but broken.
pub fn device_count() -> Result<usize> {
    static COUNT: OnceCell<Result<usize>> = OnceCell::new();
    let count = || {
        if !libraries::has_driver() {
            return Ok(0);
        }
        match result::init().and_then(|()| result::device::get_count()) {
            Ok(count) => Ok(count as usize),
            Err(DriverError(
                sys::CUresult::CUDA_ERROR_NO_DEVICE | sys::CUresult::CUDA_ERROR_STUB_LIBRARY,
            )) => Ok(0),
            Err(DriverError(code)) => Err(Error::unavailable(
                "cuda",
                format_args!("the driver did not start ({code:?}); reinstall it"),
            )),
        }
    };
    COUNT.get_or_init(count).clone()
}

impl Gpu {
    /// The card with this number.
    pub fn get(ordinal: usize) -> Result<&'static Gpu> {
        static GPUS: OnceCell<Vec<OnceCell<Gpu>>> = OnceCell::new();
        let gpus =
            GPUS.get_or_try_init(|| Ok::<_, Error>((0..device_count()?).map(|_| OnceCell::new()).collect()))?;
        let missing = || {
            Error::unavailable(
                format_args!("cuda:{ordinal}"),
                format_args!("{} NVIDIA cards were found", gpus.len()),
            )
        };
        gpus.get(ordinal).ok_or_else(missing)?.get_or_try_init(|| Gpu::open(ordinal))
    }

    fn open(ordinal: usize) -> Result<Gpu> {
        let mut driver = 0;
        // SAFETY: it writes one integer.
        unsafe { sys::cuDriverGetVersion(&mut driver) }.result().during("cuDriverGetVersion")?;
        if driver < OLDEST_DRIVER {
            let reason = format_args!("the driver is for CUDA {}, and 12 or later is needed", driver / 1000);
            return Err(Error::unavailable("cuda", reason));
        }
        let device = result::device::get(ordinal as i32).during("cuDeviceGet")?;
        // SAFETY: `device` came from the driver.
        let attribute =
            |which| unsafe { result::device::get_attribute(device, which) }.during("cuDeviceGetAttribute");
        let major = attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
        let arch = (major * 10 + attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?) as u32;
        let mut specs = Specs {
            arch,
            clusters: arch >= 90,
            wgmma: arch == 90,
            processors: attribute(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as usize,
            shared_memory: attribute(Attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?
                as usize,
        };
        if std::env::var_os("BACKFUSE_CUDA_PORTABLE").is_some_and(|value| value == "1") {
            specs = Specs { arch, processors: specs.processors, ..Specs::PORTABLE };
        }
        let name = result::device::get_name(device).during("cuDeviceGetName")?;
        if specs.arch < OLDEST_ARCH {
            let reason = format_args!("{name} is sm_{}, and sm_{OLDEST_ARCH} or later is needed", specs.arch);
            return Err(Error::unavailable(format_args!("cuda:{ordinal}"), reason));
        }
        libraries::load_nvrtc()?;
        // SAFETY: `device` came from the driver. The context is never released.
        let context = unsafe { result::primary_ctx::retain(device) }.during("cuDevicePrimaryCtxRetain")?;
        // SAFETY: the context was just retained.
        unsafe { result::ctx::set_current(context) }.during("cuCtxSetCurrent")?;
        Ok(Gpu {
            ordinal,
            name,
            specs,
            context,
            default_stream: OnceCell::new(),
            deterministic: AtomicBool::new(false),
            fault_record: FaultRecord::new()?,
            pool: Pool::default(),
            functions: Functions::default(),
            blas: OnceCell::new(),
        })
    }

    /// The card's number.
    pub fn ordinal(&self) -> usize {
        self.ordinal
    }

    /// The card's product name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The card's limits.
    pub fn specs(&self) -> Specs {
        self.specs
    }

    /// Whether every op must repeat bit for bit.
    pub fn is_deterministic(&self) -> bool {
        self.deterministic.load(Ordering::Relaxed)
    }

    /// Sets [`Gpu::is_deterministic`] for the whole process.
    pub fn set_deterministic(&self, deterministic: bool) {
        self.deterministic.store(deterministic, Ordering::Relaxed);
    }

    /// Bytes that buffers hold on this card.
    pub fn usage(&self) -> Usage {
        self.pool.usage()
    }

    /// Starts the peak of [`Gpu::usage`] again.
    pub fn reset_peak(&self) {
        self.pool.reset_peak();
    }

    /// Returns the pool's idle blocks to the driver.
    pub fn release_idle(&self) {
        self.pool.trim(0);
    }

    /// The stream that ops use unless the caller supplies one.
    pub fn default_stream(&'static self) -> Result<&'static Arc<Stream>> {
        self.default_stream.get_or_try_init(|| Stream::new(self))
    }

    /// Makes this card current on the calling thread, whichever was before.
    #[inline]
    pub(crate) fn bind(&self) -> Result<()> {
        // SAFETY: the context is retained for ever.
        unsafe { result::ctx::set_current(self.context) }.during("cuCtxSetCurrent")
    }
}

/// Turns a driver error into ours.
pub(crate) trait During<T> {
    fn during(self, call: &'static str) -> Result<T>;
}

impl<T> During<T> for Result<T, DriverError> {
    #[inline]
    fn during(self, call: &'static str) -> Result<T> {
        self.map_err(|error| Error::Vendor { call, message: error.to_string() })
    }
}
