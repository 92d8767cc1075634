//! Which probabilities dropout keeps. Each is a hash of its place, so backward needs no record of them.
//! `cuda/portable/scores.cuh` has the same hash.

use backfuse_elementwise::mix_seed;

use crate::Dropout;

#[derive(Clone, Copy, Default)]
pub(crate) struct Draws {
    key: [u32; 2],
    /// The least draw that is kept.
    pub threshold: u32,
}

impl Dropout {
    /// Whether the probability of `key` for `query` survives. `head` counts through the whole batch, and tokens
    /// through all packed sequences.
    pub fn keeps(&self, head: usize, query: usize, key: usize) -> bool {
        let draws = self.draws();
        draws.keeps(draws.row(head, query), key)
    }

    /// What the survivors are multiplied by.
    pub(crate) fn boost(&self) -> f32 {
        (1.0 - f64::from(self.probability)).recip() as f32
    }

    pub(crate) fn draws(&self) -> Draws {
        let key = mix_seed(self.seed);
        Draws { key: [key as u32, (key >> 32) as u32], threshold: (self.probability * 2f32.powi(32)) as u32 }
    }
}

impl Draws {
    /// What all of a query's draws start from.
    #[inline(always)]
    pub fn row(self, head: usize, query: usize) -> u32 {
        mix(mix(self.key[0].wrapping_add(head as u32)).wrapping_add(query as u32))
    }

    #[inline(always)]
    pub fn keeps(self, row: u32, key: usize) -> bool {
        mix(row.wrapping_add((key as u32).wrapping_mul(0x9e37_79b9)) ^ self.key[1]) >= self.threshold
    }
}

/// The constants are from Chris Wellons's search for 32-bit hashes of low bias.
#[inline(always)]
fn mix(bits: u32) -> u32 {
    let bits = (bits ^ (bits >> 16)).wrapping_mul(0x7feb_352d);
    let bits = (bits ^ (bits >> 15)).wrapping_mul(0x846c_a68b);
    bits ^ (bits >> 16)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_right_share_is_kept_and_neighbours_are_independent() {
        let keeps = |[seed, head, query, key]: [usize; 4]| {
            Dropout { probability: 0.25, seed: seed as u64 }.keeps(head, query, key)
        };
        let places = || (0..1 << 18).map(|at| [0, at >> 14, (at >> 7) % 128, at % 128]);
        let share = |count: usize| count as f64 / f64::from(1 << 18);
        assert!((share(places().filter(|&at| keeps(at)).count()) - 0.75).abs() < 0.004);
        for step in [[1, 0, 0, 0], [0, 1, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1], [0, 0, 1, 1]] {
            let both =
                |at: &[usize; 4]| keeps(*at) && keeps(std::array::from_fn(|axis| at[axis] + step[axis]));
            assert!((share(places().filter(both).count()) - 0.75 * 0.75).abs() < 0.005, "{step:?}");
        }
    }
}
