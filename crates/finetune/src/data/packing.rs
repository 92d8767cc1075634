//! Which examples share a row.

use std::{cmp::Reverse, collections::BTreeSet, ops::Range};

/// How many of the next examples a row may choose from. More would waste less, and stray further from the
/// file's order.
const LOOK_AHEAD: usize = 1000;

/// Each row starts with the earliest sequence that is left, and then takes the longest ones that fit.
pub fn pack(sequences: &[Range<usize>], window: usize) -> Vec<Vec<Range<usize>>> {
    let key = |index: usize| (sequences[index].len(), Reverse(index));
    let (mut rows, mut waiting, mut unseen) = (Vec::new(), BTreeSet::new(), (0..sequences.len()).map(key));
    for first in 0..sequences.len() {
        waiting.extend(unseen.by_ref().take(LOOK_AHEAD - waiting.len()));
        if !waiting.remove(&key(first)) {
            continue;
        }
        let (mut row, mut room) = (vec![sequences[first].clone()], window - sequences[first].len());
        while let Some(&longest @ (length, Reverse(index))) = waiting.range(..=(room, Reverse(0))).next_back()
        {
            waiting.remove(&longest);
            row.push(sequences[index].clone());
            waiting.extend(unseen.next());
            room -= length;
        }
        row.sort_unstable_by_key(|sequence| sequence.start);
        row.shrink_to_fit();
        rows.push(row);
    }
    rows
}
