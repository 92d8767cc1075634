//! Matrix products through cuBLASLt, with one cached plan per problem.

use std::{ffi::c_void, sync::Arc};

use backfuse_core::{DType, Error, Result};
use cudarc::cublaslt::{
    result::{self, CublasError},
    sys::{
        self, cublasLtMatmulDescAttributes_t as DescAttribute,
        cublasLtMatmulPreferenceAttributes_t as Preference,
        cublasLtMatrixLayoutAttribute_t as LayoutAttribute,
    },
};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use crate::{Stream, libraries};

/// Plans are dropped when there are this many, so that ever-changing shapes do not grow memory.
const MOST_PLANS: usize = 4096;

/// How one batch of matrices lies in memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct GemmOperand {
    /// The element type.
    pub dtype: DType,
    /// Whether columns are dense, rather than rows. The output's rows must be.
    pub transposed: bool,
    /// Elements between dense rows or columns.
    pub pitch: usize,
    /// Elements between matrices.
    pub batch_stride: usize,
}

/// `out[rows, cols] = left[rows, depth] · right[depth, cols]` for each matrix of a batch, summed in f32.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[expect(missing_docs, reason = "the formula names the fields")]
pub struct Gemm {
    pub batch: usize,
    pub rows: usize,
    pub cols: usize,
    pub depth: usize,
    /// Left, right and out.
    pub operands: [GemmOperand; 3],
    /// Whether f32 inputs may be cut to TF32.
    pub allow_tf32: bool,
    /// Whether the product is added to what `out` holds.
    pub accumulate: bool,
    /// Whether `cols` numbers of `out`'s dtype are added to each row.
    pub has_bias: bool,
    /// The bytes of scratch that it may use.
    pub workspace: usize,
}

impl Gemm {
    /// The scratch that NVIDIA recommends for Hopper, in bytes.
    pub const WORKSPACE: usize = 32 << 20;
}

type Plans = FxHashMap<(Gemm, [u32; 3]), Arc<Plan>>;

pub(crate) struct Blas {
    handle: sys::cublasLtHandle_t,
    /// By problem and by the alignment of its three addresses.
    plans: Mutex<Plans>,
}

struct Plan {
    description: sys::cublasLtMatmulDesc_t,
    /// cuBLASLt's A, B and C, which are our right, left and out: it works column-major, on outᵀ = rightᵀ · leftᵀ.
    layouts: [sys::cublasLtMatrixLayout_t; 3],
    algorithm: sys::cublasLtMatmulAlgo_t,
    /// Held from setting the bias's address in `description` until the product is queued.
    bias_turn: Mutex<()>,
}

// SAFETY: a finished plan is only read, except under `bias_turn`.
unsafe impl Send for Plan {}
// SAFETY: as above.
unsafe impl Sync for Plan {}

impl Stream {
    /// Queues `gemm` on the addresses of left, right and out.
    ///
    /// # Safety
    /// The addresses must hold what `gemm` describes. `bias` and `workspace` must be aligned to 256 bytes.
    pub unsafe fn gemm(&self, gemm: &Gemm, addresses: [u64; 3], bias: u64, workspace: u64) -> Result<()> {
        let failure = |CublasError(status)| Error::Vendor {
            call: "cuBLASLt",
            message: format!("{status:?} for {gemm:?}"),
        };
        tracing::Span::current().record("kernel", "cuBLASLt");
        self.gpu().bind()?;
        let blas = self.gpu().blas.get_or_try_init(|| {
            libraries::load_cublaslt()?;
            Ok::<_, Error>(Blas {
                handle: result::create_handle().map_err(failure)?,
                plans: Mutex::default(),
            })
        })?;
        let alignments = std::array::from_fn(|index| {
            let GemmOperand { dtype, batch_stride, .. } = gemm.operands[index];
            1 << (addresses[index] | (batch_stride * dtype.size()) as u64 | 256).trailing_zeros()
        });
        let plan = blas.plan(gemm, alignments, bias).map_err(failure)?;
        let _turn = gemm.has_bias.then(|| plan.bias_turn.lock());
        if gemm.has_bias {
            plan.set_bias(bias).map_err(failure)?;
        }
        let [left, right, out] = addresses.map(|address| address as *mut c_void);
        let ([a, b, c], one, old_share) = (plan.layouts, 1.0f32, f32::from(gemm.accumulate));
        let (alpha, beta) = ((&raw const one).cast(), (&raw const old_share).cast());
        // SAFETY: the caller's promise.
        unsafe {
            let (workspace, stream) = (workspace as *mut c_void, self.raw().cast());
            let (handle, description, algorithm) = (blas.handle, plan.description, &plan.algorithm);
            result::matmul(
                handle,
                description,
                alpha,
                beta,
                right,
                a,
                left,
                b,
                out,
                c,
                out,
                c,
                algorithm,
                workspace,
                gemm.workspace,
                stream,
            )
        }
        .map_err(failure)
    }
}

impl Blas {
    fn plan(&self, gemm: &Gemm, alignments: [u32; 3], bias: u64) -> Result<Arc<Plan>, CublasError> {
        let mut plans = self.plans.lock();
        if let Some(plan) = plans.get(&(*gemm, alignments)) {
            return Ok(plan.clone());
        }
        if plans.len() >= MOST_PLANS {
            plans.clear();
        }
        let mut plan = Plan::describe(gemm)?;
        if gemm.has_bias {
            plan.set_bias(bias)?;
        }
        plan.algorithm = self.choose_algorithm(&plan, alignments, gemm.workspace)?;
        Ok(plans.entry((*gemm, alignments)).or_insert(Arc::new(plan)).clone())
    }

    fn choose_algorithm(
        &self,
        plan: &Plan,
        [left, right, out]: [u32; 3],
        workspace: usize,
    ) -> Result<sys::cublasLtMatmulAlgo_t, CublasError> {
        let preference = result::create_matmul_pref()?;
        // Split sums must be combined in f32, not in the output's dtype.
        let in_f32 = sys::cublasLtReductionScheme_t::CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE as u32;
        // SAFETY: each attribute has the type that cuBLASLt documents, and the preference is destroyed once.
        unsafe {
            let set = |attribute, value: &[u8]| {
                result::set_matmul_pref_attribute(preference, attribute, value.as_ptr().cast(), value.len())
            };
            let choose = || {
                set(Preference::CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, &(workspace as u64).to_ne_bytes())?;
                set(Preference::CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, &in_f32.to_ne_bytes())?;
                set(Preference::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, &right.to_ne_bytes())?;
                set(Preference::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, &left.to_ne_bytes())?;
                set(Preference::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, &out.to_ne_bytes())?;
                set(Preference::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, &out.to_ne_bytes())?;
                let [a, b, c] = plan.layouts;
                result::get_matmul_algo_heuristic(self.handle, plan.description, a, b, c, c, preference)
            };
            let chosen = choose();
            result::destroy_matmul_pref(preference)?;
            Ok(chosen?.algo)
        }
    }
}

impl Plan {
    fn describe(gemm: &Gemm) -> Result<Plan, CublasError> {
        let [left, right, out] = gemm.operands;
        let compute = match gemm.allow_tf32 && left.dtype == DType::F32 {
            true => sys::cublasComputeType_t::CUBLAS_COMPUTE_32F_FAST_TF32,
            false => sys::cublasComputeType_t::CUBLAS_COMPUTE_32F,
        };
        let mut plan = Plan {
            description: result::create_matmul_desc(compute, sys::cudaDataType::CUDA_R_32F)?,
            layouts: [std::ptr::null_mut(); 3],
            algorithm: sys::cublasLtMatmulAlgo_t { data: [0; 8] },
            bias_turn: Mutex::new(()),
        };
        // CUBLAS_OP_N is 0 and CUBLAS_OP_T is 1.
        plan.set(DescAttribute::CUBLASLT_MATMUL_DESC_TRANSA, &i32::from(right.transposed).to_ne_bytes())?;
        plan.set(DescAttribute::CUBLASLT_MATMUL_DESC_TRANSB, &i32::from(left.transposed).to_ne_bytes())?;
        if gemm.has_bias {
            let epilogue = sys::cublasLtEpilogue_t::CUBLASLT_EPILOGUE_BIAS as u32;
            plan.set(DescAttribute::CUBLASLT_MATMUL_DESC_EPILOGUE, &epilogue.to_ne_bytes())?;
        }
        let matrices =
            [(right, gemm.depth, gemm.cols), (left, gemm.rows, gemm.depth), (out, gemm.rows, gemm.cols)];
        for (layout, (operand, rows, cols)) in plan.layouts.iter_mut().zip(matrices) {
            let (dense, other) = if operand.transposed { (rows, cols) } else { (cols, rows) };
            let dtype = match operand.dtype {
                DType::Bf16 => sys::cudaDataType::CUDA_R_16BF,
                DType::F16 => sys::cudaDataType::CUDA_R_16F,
                _ => sys::cudaDataType::CUDA_R_32F,
            };
            *layout = result::create_matrix_layout(dtype, dense as u64, other as u64, operand.pitch as i64)?;
            let (count, stride) = (gemm.batch as i32, operand.batch_stride as i64);
            // SAFETY: the count is an i32 and the stride an i64.
            unsafe {
                result::set_matrix_layout_attribute(
                    *layout,
                    LayoutAttribute::CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT,
                    (&raw const count).cast(),
                    4,
                )?;
                result::set_matrix_layout_attribute(
                    *layout,
                    LayoutAttribute::CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET,
                    (&raw const stride).cast(),
                    8,
                )?;
            }
        }
        Ok(plan)
    }

    fn set_bias(&self, address: u64) -> Result<(), CublasError> {
        self.set(DescAttribute::CUBLASLT_MATMUL_DESC_BIAS_POINTER, &address.to_ne_bytes())
    }

    fn set(&self, attribute: DescAttribute, value: &[u8]) -> Result<(), CublasError> {
        // SAFETY: cuBLASLt copies the value, and refuses one of the wrong size.
        unsafe {
            result::set_matmul_desc_attribute(self.description, attribute, value.as_ptr().cast(), value.len())
        }
    }
}

impl Drop for Plan {
    fn drop(&mut self) {
        // SAFETY: each descriptor is ours, and queued products no longer read them.
        unsafe {
            let _ = result::destroy_matmul_desc(self.description);
            for layout in self.layouts.into_iter().filter(|layout| !layout.is_null()) {
                let _ = result::destroy_matrix_layout(layout);
            }
        }
    }
}
