//! Storage on the CPU, which is a `Vec`.

use backfuse_tensor::{DType, Error, Result};
use bytemuck::Zeroable;
use candle_core::CpuStorage;

use super::Extent;

pub fn allocate(len: usize, dtype: DType) -> Result<CpuStorage> {
    let storage = match dtype {
        DType::Bf16 => zeroed(len).map(CpuStorage::BF16),
        DType::F16 => zeroed(len).map(CpuStorage::F16),
        _ => zeroed(len).map(CpuStorage::F32),
    };
    storage
        .ok_or_else(|| Error::OutOfMemory { device: "cpu".into(), bytes: len.saturating_mul(dtype.size()) })
}

/// Fresh pages are zero already, so they stay untouched until a kernel's threads write them.
fn zeroed<T: Zeroable>(len: usize) -> Option<Vec<T>> {
    backfuse_cpu::require_room(len.saturating_mul(size_of::<T>())).ok()?;
    let values = bytemuck::try_zeroed_vec(len).ok()?;
    #[cfg(target_os = "linux")]
    ask_for_huge_pages(&values);
    Some(values)
}

/// candle frees each result, so none can be pooled, and faulting in small pages costs more than most kernels.
#[cfg(target_os = "linux")]
fn ask_for_huge_pages<T>(values: &[T]) {
    const HUGE_PAGE: usize = 2 << 20;
    let range = values.as_ptr_range();
    let start = range.start.addr().next_multiple_of(HUGE_PAGE);
    let bytes = range.end.addr().saturating_sub(start) / HUGE_PAGE * HUGE_PAGE;
    if bytes > 0 {
        // SAFETY: the pages lie within `values`, and this advice leaves their content alone.
        unsafe { libc::madvise(range.start.with_addr(start).cast_mut().cast(), bytes, libc::MADV_HUGEPAGE) };
    }
}

pub fn reading(storage: &CpuStorage) -> Extent {
    fn extent<T>(values: &[T]) -> Extent {
        Extent { address: values.as_ptr().expose_provenance(), bytes: size_of_val(values) }
    }
    match storage {
        CpuStorage::F32(values) => extent(values),
        CpuStorage::BF16(values) => extent(values),
        CpuStorage::F16(values) => extent(values),
        CpuStorage::U32(values) => extent(values),
        CpuStorage::I16(values) => extent(values),
        CpuStorage::I32(values) => extent(values),
        CpuStorage::I64(values) => extent(values),
        _ => Extent::default(),
    }
}

pub fn writing(storage: &mut CpuStorage) -> Extent {
    fn extent<T>(values: &mut [T]) -> Extent {
        Extent { bytes: size_of_val(values), address: values.as_mut_ptr().expose_provenance() }
    }
    match storage {
        CpuStorage::F32(values) => extent(values),
        CpuStorage::BF16(values) => extent(values),
        CpuStorage::F16(values) => extent(values),
        _ => reading(storage),
    }
}
