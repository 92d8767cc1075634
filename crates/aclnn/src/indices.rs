//! Indices that are known to be in range, and the operators that follow them. Those check nothing themselves.

use backfuse_tensor::{DType, Error, Result, Tensor, dims};

use crate::{Array, Block, Queue, array::Element, operators::*};

/// Integers from 0 to just below a limit. With a limit of 0 they are zeros, and are never followed.
#[derive(Clone)]
pub struct Indices<'a> {
    /// i32 or i64.
    values: Array<'a>,
    limit: usize,
    /// Of the values' memory, which anyone who has them can write.
    version: Option<u64>,
}

/// Indices for a fused operator, whose other arguments say what is in range.
pub struct Vouched<'a>(pub(crate) &'a Indices<'a>);

impl<'a> Queue<'a> {
    /// 0, 1, 2 and so on.
    pub fn places(self, len: usize) -> Indices<'a> {
        Indices::new(self.counting_in(len, DType::I64), len)
    }
}

impl<'a> Indices<'a> {
    /// # Safety
    /// `values` must be i32 or i64, at least 0 and below `limit`.
    pub unsafe fn trusted(values: Array<'a>, limit: usize) -> Indices<'a> {
        Indices::new(values, limit)
    }

    fn new(values: Array<'a>, limit: usize) -> Indices<'a> {
        Indices { version: values.memory.as_ref().ok().map(Tensor::version), values, limit }
    }

    /// The integers, which hold an error if they have been written since they were known to be in range.
    pub(crate) fn checked(&self) -> Array<'a> {
        self.values.clone().failed_if(match &self.values.memory {
            Ok(tensor) if Some(tensor.version()) != self.version => {
                Err(Error::argument("aclnn", "indices", "overwritten", "them as they were checked"))
            }
            _ => Ok(()),
        })
    }

    /// # Safety
    /// They must be in range for the operator that is given them, and the ends of groups must not decrease.
    pub unsafe fn vouched(&self) -> Vouched<'_> {
        Vouched(self)
    }

    /// The integers.
    pub fn values(&self) -> &Array<'a> {
        &self.values
    }

    /// As [`Array::reshape`].
    pub fn reshape(&self, shape: &[usize]) -> Indices<'a> {
        Indices::new(self.checked().reshape(shape), self.limit)
    }

    /// As [`Array::narrow`].
    pub fn narrow(&self, axis: usize, start: usize, len: usize) -> Indices<'a> {
        Indices::new(self.checked().narrow(axis, start, len), self.limit)
    }

    /// As [`Array::broadcast_to`].
    pub fn broadcast_to(&self, shape: &[usize]) -> Indices<'a> {
        Indices::new(self.checked().broadcast_to(shape), self.limit)
    }

    /// As [`Array::block`].
    pub fn block(&self, block: &Block) -> Indices<'a> {
        Indices::new(self.checked().block(block), self.limit)
    }

    /// As [`Array::rows`].
    pub fn rows(&self, rows: &Indices<'a>) -> Indices<'a> {
        Indices::new(self.checked().rows(rows), self.limit)
    }

    /// Whether there is anything to follow along an axis of this length.
    fn lead_into(&self, len: usize) -> bool {
        assert!(self.limit <= len, "indices below {} for an axis of {len}", self.limit);
        self.limit > 0 && self.values.numel() > 0
    }

    fn flat(&self) -> Indices<'a> {
        self.reshape(&[self.values.numel()])
    }
}

impl<'a> Array<'a> {
    /// These integers, with 0 for those that are not below `limit` or are negative; and which those were.
    pub fn within(&self, limit: usize) -> (Indices<'a>, Array<'a>) {
        // Always a copy, which no other thread can write between the test and the choice.
        let wide =
            if self.element == Element::Number(DType::I64) { self.copy() } else { self.cast(DType::I64) };
        let zero = self.queue.constant(0usize, DType::I64);
        let is_outside = wide.is_below(&zero) | wide.is_above(limit as i64 - 1);
        (Indices::new(is_outside.choose(zero, wide), limit), is_outside)
    }

    /// Sorted along the last axis, which holds no NaN, and where each came from. Equal ones keep their order.
    pub fn sorted(&self, descending: bool) -> (Array<'a>, Indices<'a>) {
        let (queue, axis, input) = (self.queue, self.last_axis(), self.wide());
        let (values, places) =
            (queue.empty(self.shape(), input.dtype()), queue.empty(self.shape(), DType::I64));
        let outcome = values.update(|_| Sort::run(queue, &input, axis, descending, &values, &places));
        (values.failed_if(outcome.clone()), Indices::new(places.failed_if(outcome), self.shape()[axis]))
    }

    /// The positions of the first axis that `indices` name, in row-major order.
    pub fn rows(&self, indices: &Indices<'a>) -> Array<'a> {
        let mut shape = dims(self.shape());
        shape[0] = indices.values.numel();
        self.queue.produce(&shape, self.dtype(), |out| out.assign_rows_of(self, indices))
    }

    /// Overwrites this dense array with `table.rows(indices)`.
    pub fn assign_rows_of(&self, table: &Array<'a>, indices: &Indices<'a>) -> Result<()> {
        match indices.lead_into(table.shape()[0]) {
            true => self.update(|queue| IndexSelect::run(queue, table, &indices.flat(), self)),
            false => self.assign(0usize),
        }
    }

    /// `self[indices[i]] = rows[i]`. Where an index repeats, any of its rows may stay.
    pub fn put_rows(&self, indices: &Indices<'a>, rows: &Array<'a>) -> Result<()> {
        let rows = rows.cast(self.dtype());
        self.update_at(0, indices, |queue| InplaceIndexCopy::run(queue, self, &indices.flat(), &rows))
    }

    /// `self[indices[i]] += rows[i]`, in no fixed order unless the device is set to be deterministic.
    pub fn add_rows(&self, indices: &Indices<'a>, rows: &Array<'a>) -> Result<()> {
        // The kernel works in place on its first argument, whatever its last is.
        self.update_at(0, indices, |queue| IndexAdd::run(queue, self, &indices.flat(), rows, self))
    }

    /// `self[row, columns[row, i]]` for a matrix, in the shape of `columns`.
    pub fn columns(&self, columns: &Indices<'a>) -> Array<'a> {
        self.queue.produce(columns.values.shape(), self.dtype(), |out| {
            match columns.lead_into(self.shape()[1]) {
                true => Gather::run(self.queue, self, 1, columns, out),
                false => out.assign(0usize),
            }
        })
    }

    /// `self[row, columns[row, i]] = values[row, i]` for a matrix.
    pub fn put_columns(&self, columns: &Indices<'a>, values: &Array<'a>) -> Result<()> {
        let values = values.cast(self.dtype()).broadcast_to(columns.values.shape());
        self.update_at(1, columns, |queue| InplaceScatter::run(queue, self, 1, columns, &values))
    }

    fn update_at(
        &self,
        axis: usize,
        indices: &Indices<'a>,
        write: impl FnOnce(Queue<'a>) -> Result<()>,
    ) -> Result<()> {
        if indices.lead_into(self.shape()[axis]) { self.update(write) } else { Ok(()) }
    }
}
