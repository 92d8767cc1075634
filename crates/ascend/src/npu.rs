//! One NPU: its context, and what is shared by all its streams.

use std::{ptr::null_mut, sync::Arc};

use backfuse_core::{
    Error, Result,
    pool::{Pool, Usage},
};
use once_cell::sync::OnceCell;
use parking_lot::Mutex;

use crate::{
    Stream,
    buffer::Block,
    checked::{call, defer, take_deferred, text},
    fault,
    raw::{Library, types::*},
    runtime::{self, InUse},
};

static NPUS: OnceCell<Vec<OnceCell<Npu>>> = OnceCell::new();

/// An NPU, opened once for the life of the process. It uses the device's default context, as `torch_npu` does.
pub struct Npu {
    ordinal: usize,
    chip: String,
    pub(crate) context: Context,
    /// Both are `None` after [`shutdown`].
    default_stream: Mutex<Option<Arc<Stream>>>,
    fault_table: Mutex<Option<Block>>,
    pub(crate) fault_address: u64,
    pub(crate) faults: fault::FaultNews,
    pub(crate) pool: Pool<Block>,
}

#[derive(Clone, Copy)]
pub struct Context(aclrtContext);

// SAFETY: any thread may make a context its current one.
unsafe impl Send for Context {}
// SAFETY: as above.
unsafe impl Sync for Context {}

impl Context {
    /// Makes this the calling thread's context, whichever was before. Keep the result while calling CANN.
    #[inline]
    pub fn bind(self) -> Result<InUse> {
        let in_use = runtime::enter()?;
        // SAFETY: the context lives until the runtime ends.
        unsafe { call!(aclrtSetCurrentContext(self.0)) }.map(|()| in_use)
    }

    /// Runs what a `drop` has to. After the runtime's end there is nothing left to release.
    pub fn release(self, release: impl FnOnce() -> Result<()>) {
        if let Ok(_in_use) = runtime::enter() {
            crate::checked::wait_before_release(|| self.bind().map(drop));
            defer(release());
        }
    }
}

impl Npu {
    /// The NPU with this number.
    pub fn get(ordinal: usize) -> Result<&'static Npu> {
        let npus = NPUS.get_or_try_init(|| {
            Ok::<_, Error>((0..runtime::start()?.devices).map(|_| OnceCell::new()).collect())
        })?;
        let missing = || {
            Error::unavailable(
                format_args!("ascend:{ordinal}"),
                format_args!("{} NPUs were found", npus.len()),
            )
        };
        npus.get(ordinal).ok_or_else(missing)?.get_or_try_init(|| {
            let _in_use = runtime::enter()?;
            Library::Base.files().and(Library::Operators.files())?;
            // SAFETY: both calls take a plain number. The first counts a use, which the second gives back.
            unsafe {
                call!(aclrtSetDevice(ordinal as i32))?;
                Npu::open(ordinal).inspect_err(|_| defer(call!(aclrtResetDevice(ordinal as i32))))
            }
        })
    }

    /// The device is current.
    fn open(ordinal: usize) -> Result<Npu> {
        let mut context = Context(null_mut());
        // SAFETY: the first call writes one handle, and the second gives a static string.
        let chip = unsafe {
            call!(aclrtGetCurrentContext(&mut context.0)).and(Ok(text(call!(aclrtGetSocName())?)))
        }?;
        if !is_supported(&chip) {
            let reason = format_args!("it is an {chip}, and an Atlas A2 or later is needed");
            return Err(Error::unavailable(format_args!("ascend:{ordinal}"), reason));
        }
        let fault_table = fault::allocate_table(context, ordinal)?;
        Ok(Npu {
            ordinal,
            chip,
            context,
            default_stream: Mutex::default(),
            fault_address: fault_table.address,
            fault_table: Mutex::new(Some(fault_table)),
            faults: Default::default(),
            pool: Pool::default(),
        })
    }

    /// The NPU's number.
    pub fn ordinal(&self) -> usize {
        self.ordinal
    }

    /// The chip, and CANN's version.
    pub fn describe(&self) -> Result<String> {
        Ok(format!(
            "{}, CANN {}",
            self.chip,
            runtime::start()?.version.as_deref().unwrap_or("of unknown version")
        ))
    }

    /// Bytes that buffers hold on this NPU.
    pub fn usage(&self) -> Usage {
        self.pool.usage()
    }

    /// Starts the peak of [`Npu::usage`] again.
    pub fn reset_peak(&self) {
        self.pool.reset_peak();
    }

    /// Returns the pool's idle blocks to the driver.
    pub fn release_idle(&self) {
        self.pool.trim(0);
    }

    /// Whether the vendor's operators sum in a fixed order, for all of the process.
    pub fn set_deterministic(&self, deterministic: bool) -> Result<()> {
        let _in_use = self.context.bind()?;
        // SAFETY: they take plain numbers. Operators of CANN 8 read the first setting, and later ones the second.
        unsafe {
            call!(aclrtCtxSetSysParamOpt(ACL_OPT_DETERMINISTIC, deterministic.into()))?;
            match call!(aclrtSetSysParamOpt(ACL_OPT_DETERMINISTIC, deterministic.into())) {
                Err(Error::Unavailable { .. }) => Ok(()),
                outcome => outcome,
            }
        }
    }

    /// The stream that ops use unless the caller supplies one.
    pub fn default_stream(&'static self) -> Result<Arc<Stream>> {
        match &mut *self.default_stream.lock() {
            Some(stream) => Ok(stream.clone()),
            absent => Ok(absent.insert(Stream::new(self)?).clone()),
        }
    }
}

/// The first generation, whose names include a bare `Ascend910B`, and the 310s lack bf16 and most operators.
fn is_supported(chip: &str) -> bool {
    let name = chip.trim_start_matches("Ascend");
    let is_a2 =
        name.strip_prefix("910B").is_some_and(|rest| rest.starts_with(|next: char| next.is_ascii_digit()));
    is_a2 || name.starts_with("910_") || name.starts_with("95")
}

/// Waits for the NPUs, gives them back and ends CANN, as the vendor asks of a process before it exits. Drop
/// your tensors first. Any later use of an NPU is an error. Without CANN this does nothing.
pub fn shutdown() -> Result<()> {
    let npus = || NPUS.get().into_iter().flatten().filter_map(OnceCell::get);
    for npu in npus() {
        let (stream, table) = (npu.default_stream.lock().take(), npu.fault_table.lock().take());
        drop((stream, table));
        npu.release_idle();
    }
    // SAFETY: each gives back the one use that `Npu::get` counted.
    let reset = |npu: &Npu| unsafe { call!(aclrtResetDevice(npu.ordinal as i32)) };
    take_deferred().and(runtime::end(|| npus().map(reset).fold(Ok(()), Result::and)))
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_the_second_generation_and_later_are_supported() {
        let supported = ["Ascend910B1", "Ascend910B2C", "Ascend910B4-1", "Ascend910_9382", "Ascend950PR"];
        assert!(supported.into_iter().all(super::is_supported));
        assert!(
            !["Ascend910B", "Ascend910A", "Ascend910ProB", "Ascend310P3"]
                .into_iter()
                .any(super::is_supported)
        );
    }
}
