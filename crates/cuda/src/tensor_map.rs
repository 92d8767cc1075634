//! Descriptions of memory for Hopper's bulk copy engine.

use backfuse_core::Result;
use cudarc::driver::sys;
use smallvec::SmallVec;

use crate::{Arg, Gpu, gpu::During};

/// Matrices of 16-bit elements, which a kernel copies in boxes that are 64 elements wide. In shared memory a
/// box has 128-byte swizzle. Outside a matrix, a load gives zeros and a store does nothing.
pub struct TensorMap(sys::CUtensorMap);

impl TensorMap {
    /// `shape` ends with a matrix's rows and columns, and `strides` are in elements. The last axis must be dense,
    /// the address and the other strides must be multiples of 16 bytes, and no axis may be empty.
    pub fn new(
        gpu: &Gpu,
        address: u64,
        shape: &[usize],
        strides: &[usize],
        box_rows: u32,
    ) -> Result<TensorMap> {
        assert!((2..=5).contains(&shape.len()) && strides.len() == shape.len());
        gpu.bind()?;
        let mut map = sys::CUtensorMap { opaque: [0; 16] };
        // The driver lists axes from the innermost. It wants an aligned stride even for an axis of length 1.
        let lens = SmallVec::<u64, 5>::from_iter(shape.iter().rev().map(|&len| len as u64));
        let byte_stride = |(&len, &stride): (&usize, &usize)| if len == 1 { 16 } else { 2 * stride as u64 };
        let byte_strides =
            SmallVec::<u64, 5>::from_iter(shape.iter().zip(strides).rev().skip(1).map(byte_stride));
        // SAFETY: the arrays have at least the lengths that the axes need. The memory is only described, not touched.
        unsafe {
            sys::cuTensorMapEncodeTiled(
                &mut map,
                sys::CUtensorMapDataType::CU_TENSOR_MAP_DATA_TYPE_UINT16,
                shape.len() as u32,
                address as *mut _,
                lens.as_ptr(),
                byte_strides.as_ptr(),
                [64, box_rows, 1, 1, 1].as_ptr(),
                [1; 5].as_ptr(),
                sys::CUtensorMapInterleave::CU_TENSOR_MAP_INTERLEAVE_NONE,
                sys::CUtensorMapSwizzle::CU_TENSOR_MAP_SWIZZLE_128B,
                sys::CUtensorMapL2promotion::CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                sys::CUtensorMapFloatOOBfill::CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
            )
        }
        .result()
        .during("cuTensorMapEncodeTiled")?;
        Ok(TensorMap(map))
    }
}

/// A `__grid_constant__` parameter of 128 bytes, aligned to 64.
impl Arg for TensorMap {
    fn append(&self, words: &mut SmallVec<u64, 64>) {
        words.extend(&self.0.opaque);
    }
}
