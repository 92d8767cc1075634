//! Visiting the elements of several layouts in step.

use std::ops::Range;

use smallvec::SmallVec;

use crate::MAX_RANK;

/// The axes of `N` operands of one shape, merged wherever all of them allow it.
#[derive(Debug)]
pub struct Walk<const N: usize> {
    /// Length and per-operand strides, innermost first. Never empty.
    axes: SmallVec<(usize, [usize; N]), 3>,
}

impl<const N: usize> Walk<N> {
    /// Visits `shape` in row-major order.
    #[inline]
    pub fn new(shape: &[usize], strides: [&[usize]; N]) -> Self {
        let mut axes = SmallVec::<(usize, [usize; N]), 3>::new();
        for (axis, &len) in shape.iter().enumerate().rev().filter(|&(_, &len)| len != 1) {
            let steps = strides.map(|strides| strides[axis]);
            match axes.last_mut() {
                Some((inner_len, inner)) if (0..N).all(|i| steps[i] == inner[i] * *inner_len) => {
                    *inner_len *= len
                }
                _ => axes.push((len, steps)),
            }
        }
        if axes.is_empty() {
            axes.push((1, [1; N]));
        }
        Walk { axes }
    }

    /// Length and per-operand strides of each merged axis, innermost first.
    #[inline]
    pub fn axes(&self) -> &[(usize, [usize; N])] {
        &self.axes
    }

    /// The number of elements.
    #[inline]
    pub fn count(&self) -> usize {
        self.axes.iter().map(|(len, _)| len).product()
    }

    /// Each operand's stride within a run.
    #[inline]
    pub fn steps(&self) -> [usize; N] {
        self.axes[0].1
    }

    /// Cuts `elements` into runs along the innermost axis: each operand's first offset, and the length.
    #[inline]
    pub fn runs(&self, elements: Range<usize>) -> impl Iterator<Item = ([usize; N], usize)> {
        let mut index = [0; MAX_RANK];
        let mut rest = elements.start;
        for (position, (len, _)) in index.iter_mut().zip(&self.axes) {
            if rest > 0 {
                (*position, rest) = (rest % len, rest / len);
            }
        }
        let mut left = elements.len();
        std::iter::from_fn(move || {
            if left == 0 {
                return None;
            }
            let run = left.min(self.axes[0].0 - index[0]);
            left -= run;
            let (mut offsets, mut carry) = ([0; N], run);
            for (position, (len, steps)) in index.iter_mut().zip(&self.axes) {
                (0..N).for_each(|i| offsets[i] += *position * steps[i]);
                (*position, carry) = if *position + carry == *len { (0, 1) } else { (*position + carry, 0) };
            }
            Some((offsets, run))
        })
    }

    /// Each operand's offset, element by element.
    #[inline]
    pub fn offsets(&self, elements: Range<usize>) -> impl Iterator<Item = [usize; N]> {
        let steps = self.steps();
        self.runs(elements).flat_map(move |(first, len)| {
            (0..len).map(move |at| std::array::from_fn(|i| first[i] + at * steps[i]))
        })
    }
}
