//! The record in which an accelerator reports a bad index, so that the host need not wait to check indices.

use parking_lot::RwLock;

use crate::{Error, Result};

/// Four i64: the site (0 for none), the row, the index and its limit.
pub const RECORD_BYTES: usize = 32;

/// Makes an error of the op's name and the row, value and limit that the device reported.
pub type Explain = fn(&'static str, usize, i64, usize) -> Error;

/// The explanation of most ops.
pub const BAD_INDEX: Explain = |op, row, value, limit| Error::Index { op, row, value, limit };

/// The ops that may report, by site number less one.
static SITES: RwLock<Vec<(&'static str, Explain)>> = RwLock::new(Vec::new());

/// The number under which `op` reports. An op has one explanation.
pub fn site(op: &'static str, explain: Explain) -> usize {
    let known = SITES.read().iter().position(|&(name, _)| name == op);
    1 + known.unwrap_or_else(|| {
        let mut sites = SITES.write();
        sites.push((op, explain));
        sites.len() - 1
    })
}

/// The error that a record holds, if any.
pub fn check(record: &[u8; RECORD_BYTES]) -> Result<()> {
    let field = |index: usize| i64::from_le_bytes(record.as_chunks().0[index]);
    let Some(site) = (field(0) as usize).checked_sub(1) else { return Ok(()) };
    let (op, explain) = SITES.read()[site];
    Err(explain(op, field(1) as usize, field(2), field(3) as usize))
}
