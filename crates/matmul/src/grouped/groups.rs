//! The two ways to say which rows a group has.

use backfuse_tensor::{Context, Result, SavedTensor, Tensor};

/// Which rows each group has, as `[groups]` of i32 or i64. A group may be empty, and rows after the last give
/// zeros. An accelerator reports a negative size, or rows that are not there, as it does a bad index.
pub type Groups<'a> = GroupsOf<&'a Tensor>;

/// [`Groups`], with their tensor borrowed, owned or saved.
#[derive(Clone, Copy, Debug)]
pub enum GroupsOf<T> {
    /// Just past each group's last row, with no leading 0.
    Offsets(T),
    /// The number of each group's rows.
    Counts(T),
}

impl<T> GroupsOf<T> {
    pub(crate) fn tensor(&self) -> &T {
        let (GroupsOf::Offsets(tensor) | GroupsOf::Counts(tensor)) = self;
        tensor
    }

    pub(crate) fn are_offsets(&self) -> bool {
        matches!(self, GroupsOf::Offsets(_))
    }

    /// The same kind of groups in another tensor.
    pub(crate) fn with<U>(&self, tensor: U) -> GroupsOf<U> {
        if self.are_offsets() { GroupsOf::Offsets(tensor) } else { GroupsOf::Counts(tensor) }
    }

    pub(crate) fn as_ref(&self) -> GroupsOf<&T> {
        self.with(self.tensor())
    }
}

impl Groups<'_> {
    pub(crate) fn save(self) -> GroupsOf<SavedTensor> {
        self.with(self.tensor().save())
    }
}

impl GroupsOf<SavedTensor> {
    pub(crate) fn get(&self, ctx: &Context, op: &'static str) -> Result<GroupsOf<Tensor>> {
        Ok(self.with(self.tensor().get(ctx, op)?))
    }
}
