use backfuse_tensor::{Error, Result};

/// For each axis of a tensor, the mesh dimension that splits it; `None` where every rank has all of it.
pub type Mapping = Vec<Option<usize>>;

/// One mapping that serves tensors with the same axes. A mesh dimension that lands on several axes stays with
/// the first one met.
pub(crate) fn merge(op: &'static str, mappings: &[Mapping]) -> Result<Mapping> {
    let refusal = |expected| Error::argument(op, "mappings", format_args!("{mappings:?}"), expected);
    let rank = mappings.first().map_or(0, Vec::len);
    let (mut claimed, mut merged) = (vec![None; rank], vec![None; rank]);
    for mapping in mappings {
        if mapping.len() != rank {
            return Err(refusal("as many axes in each"));
        }
        for (axis, &dimension) in mapping.iter().enumerate().filter(|(_, dimension)| dimension.is_some()) {
            if claimed[axis].is_some() && claimed[axis] != dimension {
                return Err(refusal("at most one mesh dimension for each axis"));
            }
            claimed[axis] = dimension;
            if !merged.contains(&dimension) {
                merged[axis] = dimension;
            }
        }
    }
    Ok(merged)
}
