//! Fetching what will be packed next, while the micro-kernel keeps the arithmetic units busy.

use crate::{Matrix, simd};

const LINE: usize = 64;

/// A walk over the cache lines of some rows. It never reads them, so it borrows nothing.
#[derive(Clone, Copy)]
pub struct Upcoming {
    next: *const u8,
    row_end: *const u8,
    row_bytes: usize,
    pitch_bytes: usize,
    rows_left: usize,
}

impl Upcoming {
    /// Nothing to fetch.
    pub const NONE: Upcoming = Upcoming {
        next: std::ptr::null(),
        row_end: std::ptr::null(),
        row_bytes: 0,
        pitch_bytes: 0,
        rows_left: 0,
    };

    /// All of `rows`.
    pub fn of(rows: Matrix<'_>) -> Upcoming {
        let (next, size) = (rows.data.bytes().as_ptr(), rows.data.dtype().size());
        // A row that starts within a line may end in one more.
        let is_aligned = (next.addr() | (rows.pitch * size)).is_multiple_of(LINE);
        let row_bytes = rows.cols * size + if is_aligned { 0 } else { LINE - 1 };
        let row_end = next.wrapping_add(row_bytes);
        Upcoming { next, row_end, row_bytes, pitch_bytes: rows.pitch * size, rows_left: rows.rows }
    }

    #[inline(always)]
    pub(super) fn is_done(&self) -> bool {
        self.rows_left == 0
    }

    #[inline(always)]
    pub(super) fn fetch_line(&mut self) {
        if self.is_done() {
            return;
        }
        simd::prefetch(self.next);
        self.next = self.next.wrapping_add(LINE);
        if self.next >= self.row_end {
            self.row_end = self.row_end.wrapping_add(self.pitch_bytes);
            (self.next, self.rows_left) = (self.row_end.wrapping_sub(self.row_bytes), self.rows_left - 1);
        }
    }
}
