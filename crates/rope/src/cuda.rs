use std::sync::Arc;

use backfuse_cuda::{Grid, Program, Source, Specs, Stream, pack_len};
use backfuse_tensor::{DType, Result, Tensor};

use crate::Turn;

static SOURCE: Source = Source(&[("rope.cu", include_str!("rope.cu"))]);

const THREADS: usize = 256;

fn program(dtype: DType, table: DType, pack: usize) -> Program {
    let types = Program::new(&SOURCE).dtype("T", dtype).dtype("Table", table);
    types.number("PACK", pack).number("THREADS", THREADS)
}

/// A program for each regime of this crate's device code.
pub fn programs(_: Specs, dtype: DType) -> Vec<Program> {
    vec![program(dtype, dtype, 1), program(dtype, DType::F32, pack_len(dtype, 0))]
}

pub fn rotate(
    stream: &Arc<Stream>,
    turns: &[Option<Turn>; 2],
    [cos, sin]: &[Tensor; 2],
    pack: usize,
    direction: f32,
) -> Result<()> {
    let (batch, tokens, packs) = (cos.shape()[0], cos.shape()[2], cos.shape()[3] / 2 / pack);
    let (mut described, mut blocks, mut dtype) = ([Default::default(); 2], [0; 2], cos.dtype());
    for (index, Turn { input, out }) in
        turns.iter().enumerate().filter_map(|(index, turn)| Some((index, turn.as_ref()?)))
    {
        let (heads, token_major) = (out.shape()[1], !out.is_contiguous());
        described[index] = ((input.heads_arg(stream)?, out.heads_arg_mut(stream)?), (heads, token_major));
        blocks[index] = (batch * tokens * heads * packs).div_ceil(THREADS);
        dtype = out.dtype();
    }
    let angles = ((cos.heads_arg(stream)?, sin.heads_arg(stream)?), ([batch, tokens, packs], direction));
    let (program, grid) = (program(dtype, cos.dtype(), pack), Grid::new(blocks[0] + blocks[1], THREADS));
    // SAFETY: sizes and strides are the tensors' own, and each half of a head is aligned to a pack.
    unsafe { stream.launch(&program, c"rope", grid, &[&described[0], &described[1], &blocks[0], &angles]) }
}
