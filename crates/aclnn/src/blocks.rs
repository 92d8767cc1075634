//! Cutting composed work into blocks, so that its f32 temporaries stay small however large the tensors are.

use std::{ops::Range, sync::LazyLock};

use crate::{Array, Queue};

/// The elements of one temporary, unless `BACKFUSE_ASCEND_BLOCK` gives another number. At 64 MiB in f32, an
/// operator's input and output fit an A2's L2 cache together.
static MOST_ELEMENTS: LazyLock<usize> = LazyLock::new(|| {
    std::env::var("BACKFUSE_ASCEND_BLOCK").ok().and_then(|given| given.parse().ok()).unwrap_or(1 << 24)
});

/// Most formulas hold no more than four temporaries at once.
const BYTES_PER_ELEMENT: usize = 16;

/// A range of each of some leading axes.
#[derive(Clone, Debug, PartialEq)]
pub struct Block(pub Vec<Range<usize>>);

impl Queue<'_> {
    /// Blocks that cover `leading` axes, each position of which stands for `cost` elements.
    pub fn blocks(self, leading: &[usize], cost: usize) -> Vec<Block> {
        self.blocks_within(leading, cost, usize::MAX)
    }

    /// As [`Queue::blocks`], with at most `elements` in a block, or else one position.
    pub fn blocks_within(self, leading: &[usize], cost: usize, elements: usize) -> Vec<Block> {
        let elements = elements.min(*MOST_ELEMENTS).min(self.ctx.temporary_bytes() / BYTES_PER_ELEMENT);
        Block::cover(leading, elements.checked_div(cost).unwrap_or(usize::MAX))
    }
}

impl Block {
    fn cover(leading: &[usize], mut room: usize) -> Vec<Block> {
        // No memory bounds the other axes of an empty tensor.
        if leading.contains(&0) {
            return Vec::new();
        }
        let mut blocks = vec![Block(Vec::new())];
        for &len in leading.iter().rev() {
            let step = room.max(1);
            let ranges = (0..len).step_by(step).map(|start| start..len.min(start.saturating_add(step)));
            let extend = |range: Range<usize>| {
                blocks.iter().map(move |Block(inner)| {
                    Block([range.clone()].into_iter().chain(inner.clone()).collect())
                })
            };
            (blocks, room) = (ranges.flat_map(extend).collect(), room / len.max(1));
        }
        blocks
    }

    /// Of only its first `axes`.
    pub fn leading(&self, axes: usize) -> Block {
        Block(self.0[..axes].to_vec())
    }
}

impl<'a> Array<'a> {
    /// Its part of `block`. An axis of length 1 is taken whole, as it would be broadcast.
    pub fn block(&self, Block(ranges): &Block) -> Array<'a> {
        let cut = |array: Array<'a>, (axis, range): (usize, &Range<usize>)| match array.shape()[axis] {
            1 => array,
            _ => array.narrow(axis, range.start, range.len()),
        };
        ranges.iter().enumerate().fold(self.clone(), cut)
    }
}

#[cfg(test)]
mod tests {
    use super::Block;

    #[test]
    fn blocks_take_inner_axes_whole_where_they_fit() {
        let cover = |elements: usize| {
            Vec::from_iter(Block::cover(&[3, 4], elements / 2).into_iter().map(|block| block.0))
        };
        assert_eq!(cover(24), [[0..3, 0..4]]);
        assert_eq!(cover(17), [[0..2, 0..4], [2..3, 0..4]]);
        assert_eq!(cover(6)[..3], [[0..1, 0..3], [0..1, 3..4], [1..2, 0..3]]);
        assert_eq!(cover(0).len(), 12);
        assert_eq!((Block::cover(&[], 1).len(), Block::cover(&[3, 0], 1).len()), (1, 0));
    }
}
