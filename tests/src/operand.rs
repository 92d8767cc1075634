//! Making inputs.

use backfuse::{Context, DType, Device, Result, Tensor, ops::elementwise};
use rand::{RngExt, SeedableRng};
use rand_pcg::Pcg64Mcg;

const PERIOD: usize = 65521;

/// What an input holds.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fill {
    /// Normal numbers with this standard deviation.
    Normal(f32),
    /// e to the power of standard normal numbers, times this.
    Positive(f32),
    /// One number.
    Constant(f32),
    /// Uniform indices below the limit; if a second value is given, it replaces every fourth or so.
    Indices(usize, Option<i64>),
    /// Uniform indices below the limit, with the second value in a random half of the places.
    HalfOne(usize, i64),
    /// Indices below the limit whose frequency falls as 1 / rank, as words' does.
    Zipf(usize),
}

/// How an input lies in memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Arrangement {
    /// Row-major.
    Dense,
    /// With four axes, the middle two swapped, as heads are after a projection.
    TokenMajor,
    /// The first and last axes swapped.
    Transposed,
    /// Rows padded to a multiple of 8, and 8 more.
    Padded,
    /// Starting one element into a wider row.
    Shifted,
    /// Every second element of a wider row.
    Stepped,
    /// The first axis repeated with a stride of 0.
    Repeated,
}

impl Arrangement {
    /// All of them.
    pub const ALL: [Arrangement; 7] = {
        use Arrangement::*;
        [Dense, TokenMajor, Transposed, Padded, Shifted, Stepped, Repeated]
    };
}

/// The description of an input.
#[derive(Clone, Debug)]
pub struct Operand {
    /// Its shape.
    pub shape: Vec<usize>,
    /// Its dtype.
    pub dtype: DType,
    /// What it holds.
    pub fill: Fill,
    /// Whether it can have a gradient.
    pub differentiable: bool,
    /// If set, its gradient goes into an f32 main gradient that starts at this value.
    pub main_grad: Option<f32>,
    /// If set, the integers that it holds in place of its fill.
    pub listed: Option<Vec<i64>>,
    /// Whether its floats start again after a prime number of them. Drawing them all takes longer than most ops.
    pub repeats: bool,
}

impl Operand {
    /// A differentiable input of standard normal numbers.
    pub fn normal(shape: &[usize], dtype: DType) -> Operand {
        Operand {
            shape: shape.to_vec(),
            dtype,
            fill: Fill::Normal(1.0),
            differentiable: true,
            main_grad: None,
            listed: None,
            repeats: false,
        }
    }

    /// An input with no gradient.
    pub fn fixed(shape: &[usize], dtype: DType, fill: Fill) -> Operand {
        Operand { fill, differentiable: false, ..Operand::normal(shape, dtype) }
    }

    /// A vector of these integers.
    pub fn listed(values: Vec<i64>, dtype: DType) -> Operand {
        Operand {
            listed: Some(values.clone()),
            ..Operand::fixed(&[values.len()], dtype, Fill::Indices(1, None))
        }
    }

    /// With other content.
    pub fn filled(self, fill: Fill) -> Operand {
        Operand { fill, ..self }
    }

    /// The tensor. The gaps of an arrangement hold data too, so a kernel that reads them goes wrong.
    pub fn make(&self, device: Device, arrangement: Arrangement, seed: u64) -> Result<Tensor> {
        let (mut stored, last) = (self.shape.clone(), self.shape.len().saturating_sub(1));
        let Some(&width) = self.shape.last() else { return self.dense(&[], device, seed) };
        let mut widened = |stored_width, start, step| {
            stored[last] = stored_width;
            self.dense(&stored, device, seed)?.slice(last, start, width, step)
        };
        let swapped = |first: usize, second: usize| {
            let mut stored = self.shape.clone();
            stored.swap(first, second);
            self.dense(&stored, device, seed)?.transpose(first, second)
        };
        match arrangement {
            // Any part of such a tensor would not hold what it should.
            _ if matches!(self.fill, Fill::HalfOne(..)) || self.listed.is_some() => {
                self.dense(&self.shape, device, seed)
            }
            Arrangement::TokenMajor if last == 3 => swapped(1, 2),
            Arrangement::Dense | Arrangement::TokenMajor => self.dense(&self.shape, device, seed),
            Arrangement::Transposed => swapped(0, last),
            Arrangement::Padded => widened(width.next_multiple_of(8) + 8, 0, 1),
            Arrangement::Shifted => widened(width + 3, 1, 1),
            Arrangement::Stepped => widened(2 * width, 0, 2),
            Arrangement::Repeated => {
                self.dense(&[&[1], &self.shape[1..]].concat(), device, seed)?.broadcast_to(&self.shape)
            }
        }
    }

    fn dense(&self, shape: &[usize], device: Device, seed: u64) -> Result<Tensor> {
        let (ctx, mut random) = (Context::current(device)?, Pcg64Mcg::seed_from_u64(seed));
        let count = shape.iter().product::<usize>();
        if self.repeats && self.dtype.is_float() && count > PERIOD {
            let (period, all) = (self.dense(&[PERIOD], device, seed)?, ctx.empty(&[count], self.dtype)?);
            for start in (0..count).step_by(PERIOD) {
                let len = PERIOD.min(count - start);
                elementwise::copy(&ctx, &all.narrow(0, start, len)?, &period.narrow(0, 0, len)?)?;
            }
            return all.view(shape);
        }
        let (listed, mut to_replace) = (self.listed.as_deref().unwrap_or_default(), count.div_ceil(2));
        let draw = |at: usize| match self.fill {
            _ if at < listed.len() => listed[at],
            Fill::HalfOne(_, one) if random.random_range(at..count) - at < to_replace => {
                to_replace -= 1;
                one
            }
            Fill::Indices(_, Some(ignored)) if random.random_ratio(1, 4) => ignored,
            Fill::Indices(limit, _) | Fill::HalfOne(limit, _) => random.random_range(0..limit as i64),
            Fill::Zipf(limit) => ((limit + 1) as f64).powf(random.random()) as i64 - 1,
            _ => unreachable!("floats are made on the device"),
        };
        let indices = (0..count).map(draw);
        match (self.fill, self.dtype) {
            (Fill::Normal(std), dtype) => elementwise::randn(&ctx, shape, dtype, std, seed),
            (Fill::Positive(scale), dtype) => elementwise::scale(
                &ctx,
                &elementwise::exp(&ctx, &elementwise::randn(&ctx, shape, dtype, 1.0, seed)?)?,
                scale,
            ),
            (Fill::Constant(value), dtype) => elementwise::full(&ctx, shape, dtype, value),
            (_, DType::Bool) => {
                Tensor::from_bools(&Vec::from_iter(indices.map(|index| index != 0)), shape, device)
            }
            (_, DType::I16) => {
                Tensor::from_slice(&indices.map(|index| index as i16).collect::<Vec<_>>(), shape, device)
            }
            (_, DType::I32) => {
                Tensor::from_slice(&indices.map(|index| index as i32).collect::<Vec<_>>(), shape, device)
            }
            _ => Tensor::from_slice(&indices.collect::<Vec<_>>(), shape, device),
        }
    }
}
