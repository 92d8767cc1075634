//! The cosines and sines of tokens' positions.

use backfuse_cpu::{require_room, try_vec};
use backfuse_elementwise::{cast, copy};
use backfuse_tensor::{Context, Device, Error, Layout, Result, Tensor};

use crate::{Frequencies, Scaling};

pub const OP: &str = "rope_tables";

/// The cosine and sine of each token's angles, in any float dtype: `[tokens, rotary]` or
/// `[batch, tokens, rotary]`, with or without a head axis of length 1. As in transformers, a row holds its
/// `rotary / 2` values twice; only the first half is read.
///
/// The builders give f32 tables. They compute angles in f64, so that distant neighbours stay apart.
#[derive(Clone, Debug)]
pub struct Tables {
    /// The cosines.
    pub cos: Tensor,
    /// The sines.
    pub sin: Tensor,
}

/// How many pairs of multimodal RoPE follow time, height and width. The three add up to all pairs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sections {
    /// In three runs, as in Qwen2-VL and Qwen2.5-VL.
    Consecutive([usize; 3]),
    /// In turn, with time taking the rest, as in Qwen3-VL and Qwen3.5.
    Interleaved([usize; 3]),
}

impl Tables {
    /// Tables `[tokens, rotary]` in which pair `i` turns by `position * theta^(-2i / rotary)`.
    pub fn new(
        positions: impl ExactSizeIterator<Item = usize>,
        rotary: usize,
        theta: f64,
        device: Device,
    ) -> Result<Tables> {
        let shape = [positions.len()];
        Tables::at(positions, &shape, &Frequencies::new(rotary, theta, Scaling::None)?, device)
    }

    /// Tables `[..shape, rotary]` for positions in row-major order: `[tokens]`, `[batch, tokens]`, or
    /// `[3, batch, tokens]` for [`Tables::merge_streams`].
    pub fn at(
        positions: impl ExactSizeIterator<Item = usize>,
        shape: &[usize],
        frequencies: &Frequencies,
        device: Device,
    ) -> Result<Tables> {
        if positions.len() != Layout::count(shape)? {
            return Err(Error::argument(
                OP,
                "positions",
                positions.len(),
                format_args!("as many as {shape:?} has"),
            ));
        }
        Tables::build(positions.map(|position| [position]), shape, frequencies, device)
    }

    /// The tables of Qwen's vision encoders, `[patches, size]`, for images of `[frames, rows, cols]` patches.
    /// Half the pairs follow a patch's row, and half its column. Each frame lists its blocks of
    /// `merge` × `merge` patches in row order, and so does each block its patches.
    pub fn for_patches(
        grids: &[[usize; 3]],
        merge: usize,
        size: usize,
        theta: f64,
        device: Device,
    ) -> Result<Tables> {
        if !size.is_multiple_of(4) {
            return Err(Error::argument(OP, "size", size, "a multiple of 4"));
        }
        let mut patches = 0usize;
        for grid @ [_, rows, cols] in grids {
            if merge == 0 || rows % merge != 0 || cols % merge != 0 {
                let expected = format_args!("a number that divides the rows and columns of {grid:?}");
                return Err(Error::argument(OP, "merge", merge, expected));
            }
            patches = patches.saturating_add(Layout::count(grid)?);
        }
        let places = grids.iter().flat_map(|&[frames, rows, cols]| {
            (0..frames * rows * cols).map(move |patch| {
                let (block, within) = (patch % (rows * cols) / (merge * merge), patch % (merge * merge));
                [
                    block / (cols / merge) * merge + within / merge,
                    block % (cols / merge) * merge + within % merge,
                ]
            })
        });
        Tables::build(places, &[patches], &Frequencies::new(size / 2, theta, Scaling::None)?, device)
    }

    /// Multimodal RoPE: from tables `[3, .., rotary]` for time, height and width, the one pair of tables
    /// `[.., rotary]` in which each pair follows its own stream. It serves every layer.
    pub fn merge_streams(&self, sections: Sections) -> Result<Tables> {
        let ctx = Context::current(self.cos.device())?;
        let (check, shape) = (ctx.begin(OP, &self.cos), self.cos.shape());
        check.float("cos", &self.cos)?;
        check.require(
            shape.len() >= 3 && shape[0] == 3,
            "cos",
            &self.cos,
            "shape [3, .., tokens, rotary]",
        )?;
        check.like("sin", &self.sin, &self.cos)?;
        let (Sections::Consecutive(counts) | Sections::Interleaved(counts)) = sections;
        let (axis, pairs) = (shape.len() - 1, counts.into_iter().fold(0, usize::saturating_add));
        let covers = pairs > 0 && [pairs, pairs.saturating_mul(2)].contains(&shape[axis]);
        check.option(
            covers,
            "sections",
            format_args!("{counts:?}"),
            "counts that add up to the tables' pairs",
        )?;
        let merge = |streams: &Tensor| {
            let merged = cast(&ctx, &streams.narrow(0, 0, 1)?, streams.dtype())?;
            for (stream, half) in
                [1, 2].into_iter().flat_map(|stream| (0..shape[axis] / pairs).map(move |half| (stream, half)))
            {
                let (first, count, step) = match sections {
                    Sections::Consecutive(_) => (counts[..stream].iter().sum(), counts[stream], 1),
                    Sections::Interleaved(_) => {
                        (stream.min(pairs), counts[stream].min((pairs + 2 - stream) / 3), 3)
                    }
                };
                let own = |table: &Tensor| table.slice(axis, half * pairs + first, count, step);
                copy(&ctx, &own(&merged)?, &own(&streams.narrow(0, stream, 1)?)?)?;
            }
            merged.view(&shape[1..])
        };
        Ok(Tables { cos: merge(&self.cos)?, sin: merge(&self.sin)? })
    }

    /// A token has `N` coordinates, each of which turns a pair for every frequency.
    fn build<const N: usize>(
        tokens: impl Iterator<Item = [usize; N]>,
        shape: &[usize],
        Frequencies { radians, magnitude }: &Frequencies,
        device: Device,
    ) -> Result<Tables> {
        let pairs = N * radians.len();
        let shape = [shape, &[2 * pairs]].concat();
        let count = Layout::count(&shape)?;
        // For both at once, since neither is touched before the other is reserved.
        require_room(2 * count * size_of::<f32>())?;
        let (mut cos, mut sin) = (try_vec(count)?, try_vec(count)?);
        for coordinates in tokens {
            for angle in
                coordinates.iter().flat_map(|&at| radians.iter().map(move |radians| at as f64 * radians))
            {
                cos.push((magnitude * angle.cos()) as f32);
                sin.push((magnitude * angle.sin()) as f32);
            }
            cos.extend_from_within(cos.len() - pairs..);
            sin.extend_from_within(sin.len() - pairs..);
        }
        Ok(Tables {
            cos: Tensor::from_slice(&cos, &shape, device)?,
            sin: Tensor::from_slice(&sin, &shape, device)?,
        })
    }
}
