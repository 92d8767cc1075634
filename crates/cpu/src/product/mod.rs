//! The matrix micro-kernel that matmul and attention share, and the packing of its operands.
//!
//! Operands are packed into 32-bit *words* along the summed axis, called the depth. A word is one f32 or,
//! where the processor can multiply them, two bf16. Layout and loops are the same for both.
//!
//! | Form | Layout | Serves as |
//! |---|---|---|
//! | rows | `[outer][word]` | left operand |
//! | steps | `[word][outer]` | left or right operand |

mod micro;
mod pack;

pub use micro::{Left, Product};
pub use pack::transpose;

use backfuse_core::DType;

use crate::simd::Level;

/// Pad the outer axis of the steps form to a multiple of this, so that whole vectors cover it.
pub const OUTER_MULTIPLE: usize = 32;

/// What a word holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Packing {
    /// Private, because `true` promises that the processor has AVX512-BF16.
    pairs: bool,
}

impl Packing {
    /// The quickest packing that holds values of `dtype` exactly.
    pub fn for_dtype(dtype: DType) -> Packing {
        Packing { pairs: dtype == DType::Bf16 && Level::current().prefers_pairs() }
    }

    /// The words that hold `depth` elements.
    #[inline(always)]
    pub fn words(self, depth: usize) -> usize {
        if self.pairs { depth.div_ceil(2) } else { depth }
    }
}

/// The columns that the micro-kernel covers at once. Right operands this wide are read in order.
pub fn panel_width() -> usize {
    (4 * Level::current().lanes()).max(OUTER_MULTIPLE)
}
