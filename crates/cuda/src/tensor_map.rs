//! Descriptions of memory for Hopper's bulk copy engine.

use backfuse_core::Result;
use cudarc::driver::sys;
use smallvec::SmallVec;

use crate::{Arg, Gpu, gpu::During};

/// Matrices of 16-bit elements, which a kernel copies in boxes that are 64 elements wide. In shared memory a
/// box has 128-byte swizzle. Outside a matrix, a load gives zeros and a store does nothing.
pub struct TensorMap(sys::CUtensorMap);

impl TensorMap {
    /// `shape` is `[matrices, rows, cols]`, and `strides` are those of the first two, in elements. The address
    /// and the strides must be multiples of 16 bytes, and no axis may be empty.
    pub fn new(
        gpu: &Gpu,
        address: u64,
        shape: [usize; 3],
        strides: [usize; 2],
        box_rows: u32,
    ) -> Result<TensorMap> {
        gpu.bind()?;
        let mut map = sys::CUtensorMap { opaque: [0; 16] };
        // The driver lists axes from the innermost.
        let lens = [shape[2], shape[1], shape[0]].map(|len| len as u64);
        let byte_strides = [strides[1], strides[0]].map(|stride| 2 * stride as u64);
        // SAFETY: the arrays have the lengths that three axes need. The memory is only described, not touched.
        unsafe {
            sys::cuTensorMapEncodeTiled(
                &mut map,
                sys::CUtensorMapDataType::CU_TENSOR_MAP_DATA_TYPE_UINT16,
                3,
                address as *mut _,
                lens.as_ptr(),
                byte_strides.as_ptr(),
                [64, box_rows, 1].as_ptr(),
                [1; 3].as_ptr(),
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
    fn append(&self, words: &mut SmallVec<[u64; 64]>) {
        words.extend_from_slice(&self.0.opaque);
    }
}
