//! Reporting a bad index in the device's record, without the host waiting to learn whether there is one.

use backfuse_ascend::FaultTable;
use backfuse_core::fault::{self, BAD_INDEX, Explain};
use backfuse_tensor::{DType, ForeignMemory, Layout, Result, Tensor};

use crate::{Array, Indices, Operand, Queue, array::Element};

impl<'a> Queue<'a> {
    /// One truth value: whether the device has a bad index that the host has yet to hear of.
    pub fn is_faulted(self) -> Array<'a> {
        let raised = self.fault_table().flat().narrow(0, FaultTable::SHAPE[1] - 1, 1);
        raised.reinterpreted(Element::Bool).narrow(1, 0, 1).reshape(&[])
    }

    /// Reports the first place where `is_bad` holds, unless an earlier report stands. `details` gives that place's
    /// row, value and limit for `explain`.
    pub fn report(
        self,
        (op, explain): (&'static str, Explain),
        is_bad: &Array<'a>,
        details: impl FnOnce(&Indices<'a>) -> [Operand<'a>; 3],
    ) -> Result<()> {
        if is_bad.numel() == 0 {
            return Ok(());
        }
        let (first, is_clean) = is_bad.flat().first_true().within(is_bad.numel());
        let ([row, value, limit], entry) = (details(&first), self.empty(&FaultTable::SHAPE[1..], DType::I64));
        for (at, field) in
            [fault::site(op, explain).into(), row, value, limit, 1usize.into()].into_iter().enumerate()
        {
            entry.narrow(0, at, 1).assign(field)?;
        }
        FaultTable::note_check(self.stream);
        // SAFETY: a truth value is 0 or 1, and the table has two rows.
        let slot = unsafe { Indices::trusted((is_clean | self.is_faulted()).cast(DType::I64), 2) };
        self.fault_table().put_rows(&slot, &entry.reshape(&[1, entry.numel()]))
    }

    /// As [`Array::within`] for a vector of `ids`, and reports the first that is outside as a bad index of `op`.
    pub fn check_indices(
        self,
        op: &'static str,
        ids: &Array<'a>,
        limit: usize,
    ) -> Result<(Indices<'a>, Array<'a>)> {
        let ids = ids.wide();
        let (indices, is_bad) = ids.within(limit);
        self.report((op, BAD_INDEX), &is_bad, |first| {
            [first.values().into(), ids.rows(first).into(), limit.into()]
        })?;
        Ok((indices, is_bad))
    }

    fn fault_table(self) -> Array<'a> {
        let address = FaultTable::address(self.stream) as usize;
        // SAFETY: the table lives as long as the NPU can be used.
        let memory = unsafe { ForeignMemory::new(self.ctx.device(), address, FaultTable::BYTES, ()) };
        let table = Layout::contiguous(&FaultTable::SHAPE)
            .and_then(|layout| Tensor::from_foreign(memory, layout, DType::I64));
        self.array(&table.expect("the table is aligned and holds its shape"))
    }
}
