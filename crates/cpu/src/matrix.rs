//! Rows of floats at a constant distance.

use std::{marker::PhantomData, ops::Range};

use backfuse_core::DType;

use crate::{
    Floats, FloatsMut,
    simd::{self, Kernel, Simd, Stores, Vectors},
};

/// A shared matrix whose rows are dense.
#[derive(Clone, Copy)]
pub struct Matrix<'a> {
    /// The elements, from the first on.
    pub data: Floats<'a>,
    /// The number of rows.
    pub rows: usize,
    /// The length of a row.
    pub cols: usize,
    /// Elements from the start of one row to the start of the next.
    pub pitch: usize,
}

impl<'a> Matrix<'a> {
    /// One row.
    #[inline(always)]
    pub fn row(&self, row: usize) -> Floats<'a> {
        self.data.slice(row * self.pitch..row * self.pitch + self.cols)
    }

    /// A rectangle of this matrix, which must not be empty.
    #[inline]
    pub fn block(&self, rows: Range<usize>, cols: Range<usize>) -> Matrix<'a> {
        let data = self.data.skip(rows.start * self.pitch + cols.start);
        Matrix { data, rows: rows.len(), cols: cols.len(), pitch: self.pitch }
    }
}

/// An exclusive matrix whose rows are dense. It splits into disjoint rectangles for threads to share.
pub struct MatrixMut<'a> {
    start: *mut u8,
    dtype: DType,
    rows: usize,
    cols: usize,
    pitch: usize,
    borrow: PhantomData<&'a mut [u8]>,
}

// SAFETY: it is an exclusive borrow of its rectangle, like `&mut [u8]`.
unsafe impl Send for MatrixMut<'_> {}

impl<'a> MatrixMut<'a> {
    /// # Panics
    /// If rows would overlap or reach past `data`.
    pub fn new(mut data: FloatsMut<'a>, rows: usize, cols: usize, pitch: usize) -> Self {
        let (dtype, count) = (data.read().dtype(), data.read().count());
        let pitch = if rows <= 1 || cols == 0 { cols } else { pitch };
        let end = rows.checked_sub(1).map_or(0, |last| last.saturating_mul(pitch).saturating_add(cols));
        assert!(dtype.is_float() && cols <= pitch && end <= count, "rows overlap or lie outside the slice");
        MatrixMut { start: data.bytes_mut().as_mut_ptr(), dtype, rows, cols, pitch, borrow: PhantomData }
    }

    /// The number of rows.
    #[inline(always)]
    pub fn rows(&self) -> usize {
        self.rows
    }

    /// The length of a row.
    #[inline(always)]
    pub fn cols(&self) -> usize {
        self.cols
    }

    /// One row.
    #[inline(always)]
    pub fn row(&mut self, row: usize) -> FloatsMut<'_> {
        assert!(row < self.rows);
        let size = self.dtype.size();
        // SAFETY: `new` checked that every row lies in the borrowed slice, and splits stay inside it.
        let bytes = unsafe {
            std::slice::from_raw_parts_mut(self.start.add(row * self.pitch * size), self.cols * size)
        };
        FloatsMut::new(bytes, self.dtype)
    }

    /// The rows before `row`, and the rest.
    pub fn split_rows(self, row: usize) -> (Self, Self) {
        (self.part(0..row, 0..self.cols), self.part(row..self.rows, 0..self.cols))
    }

    /// The columns before `col`, and the rest.
    pub fn split_cols(self, col: usize) -> (Self, Self) {
        (self.part(0..self.rows, 0..col), self.part(0..self.rows, col..self.cols))
    }

    /// Tiles of at most `height` × `width`, row by row, each with the row and column where it starts.
    pub fn tiles(
        self,
        height: usize,
        width: usize,
    ) -> impl ExactSizeIterator<Item = (usize, usize, Self)> + Send {
        let (height, width) = (height.max(1), width.max(1));
        let across = self.cols.div_ceil(width);
        (0..self.rows.div_ceil(height) * across).map(move |tile| {
            let whole = &self;
            let (row, col) = (tile / across * height, tile % across * width);
            (row, col, whole.part(row..whole.rows.min(row + height), col..whole.cols.min(col + width)))
        })
    }

    /// Bands of at most `height` whole rows, each with the row where it starts.
    pub fn bands(self, height: usize) -> impl ExactSizeIterator<Item = (usize, Self)> + Send {
        let cols = self.cols;
        self.tiles(height, cols).map(|(row, _, band)| (row, band))
    }

    /// Private, because callers must consume `self` and hand out only disjoint parts.
    fn part(&self, rows: Range<usize>, cols: Range<usize>) -> Self {
        assert!(
            rows.start <= rows.end
                && rows.end <= self.rows
                && cols.start <= cols.end
                && cols.end <= self.cols
        );
        let start = self.start.wrapping_add((rows.start * self.pitch + cols.start) * self.dtype.size());
        MatrixMut { start, rows: rows.len(), cols: cols.len(), ..*self }
    }
}

/// Rounds a matrix, times `factor`, into one of the same size.
pub fn convert(input: Matrix<'_>, factor: f32, out: MatrixMut<'_>) {
    struct Convert<'a>(Matrix<'a>, f32, MatrixMut<'a>);
    impl Kernel for Convert<'_> {
        #[inline(always)]
        fn run<S: Simd>(mut self, vectors: Vectors<S>) {
            for row in 0..self.2.rows() {
                vectors.convert(self.0.row(row), self.1, &mut self.2.row(row));
            }
        }
    }
    simd::run(Stores::Cached, Convert(input, factor, out));
}
