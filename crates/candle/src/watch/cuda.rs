use std::sync::Arc;

use backfuse_cuda::{Grid, Program, Source, Stream};
use backfuse_tensor::{Error, Result};

use super::{EXPECTED, PLACES, Samples};
use crate::Array;

static SOURCE: Source = Source(&[("watch.cu", include_str!("watch.cu"))]);

/// Stores the samples, or else `compares` them.
pub fn launch(stream: &Arc<Stream>, samples: &Samples, array: &Array, compares: bool) -> Result<()> {
    let program = Program::new(&SOURCE).number("PLACES", PLACES);
    let fault = stream.explained_fault_site("backward", |op, _, _, len| {
        Error::argument(
            op,
            "saved",
            format_args!("a tensor of {len} elements that changed since forward"),
            EXPECTED,
        )
    });
    let (first, size, bits) =
        (array.address(stream)?, array.dtype().size(), samples.bits.address_mut(stream)?);
    // SAFETY: the offsets are those of the array's elements, and `bits` has a word for each.
    unsafe {
        stream.launch(
            &program,
            c"watch",
            Grid::new(1, PLACES),
            &[&first, &size, &array.numel(), &samples.offsets, &bits, &compares, &fault],
        )
    }
}
