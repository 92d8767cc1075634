//! Sequences of different lengths, packed end to end.

use std::{cmp::Reverse, ops::Range, sync::Arc};

use backfuse_tensor::{Device, Error, Result, Tensor};

use crate::TOKEN_LIMIT;

/// Where packed sequences begin and end. Make it once for a batch, and give it to every layer.
#[derive(Clone, Debug)]
pub struct Sequences {
    /// The queries and the keys of each, the most costly first, since work is handed out in this order.
    pub(crate) ranges: Arc<[[Range<usize>; 2]]>,
    /// Where the last one's queries and keys end.
    pub(crate) ends: [usize; 2],
    /// The same on the device, as `Packed` in `cuda/places.cuh`.
    pub(crate) table: Tensor,
}

impl Sequences {
    /// Sequence `i` has the tokens `offsets[i]..offsets[i + 1]`, which may be none. The offsets start at 0, as
    /// FlashAttention's `cu_seqlens` do. Tokens past the last one get zeros, in the output and in the gradients.
    pub fn new(offsets: &[usize], device: Device) -> Result<Sequences> {
        Sequences::with_keys(offsets, offsets, device)
    }

    /// As [`Sequences::new`], for queries and keys that are split differently.
    pub fn with_keys(query_offsets: &[usize], key_offsets: &[usize], device: Device) -> Result<Sequences> {
        let ends = [end("query_offsets", query_offsets)?, end("key_offsets", key_offsets)?];
        if query_offsets.len() != key_offsets.len() {
            return Err(Error::shape(
                "sequences",
                "key_offsets",
                &[key_offsets.len()],
                "as many as the queries'",
            ));
        }
        let pairs = query_offsets.windows(2).zip(key_offsets.windows(2));
        let mut ranges = Vec::from_iter(pairs.map(|pair| [pair.0, pair.1].map(|ends| ends[0]..ends[1])));
        ranges.retain(|[queries, keys]| queries.len() + keys.len() > 0);
        ranges.sort_by_key(|[queries, keys]| Reverse(queries.len() * keys.len()));
        let (mut rows, mut before) = (Vec::new(), [0, 0]);
        for [queries, keys] in &ranges {
            let row = [queries.start, queries.len(), keys.start, keys.len(), before[0], before[1]];
            rows.extend(row.map(|count| count as i32));
            before = [before[0] + queries.len(), before[1] + keys.len()];
        }
        Ok(Sequences {
            table: Tensor::from_slice(&rows, &[ranges.len(), 6], device)?,
            ranges: ranges.into(),
            ends,
        })
    }
}

fn end(argument: &'static str, offsets: &[usize]) -> Result<usize> {
    let refuse = |got: String, expected| Err(Error::argument("sequences", argument, got, expected));
    if let Some(pair) = offsets.windows(2).find(|pair| pair[0] > pair[1]) {
        return refuse(format!("{} after {}", pair[1], pair[0]), "offsets that never decrease");
    }
    match (offsets.first(), offsets.last()) {
        (Some(0), Some(&last)) if last < TOKEN_LIMIT => Ok(last),
        (Some(0), Some(last)) => refuse(format!("ending at {last}"), "fewer than 2^30 tokens"),
        (Some(first), _) => refuse(format!("starting at {first}"), "offsets that start at 0"),
        (None, _) => refuse("empty".into(), "offsets that start at 0"),
    }
}
