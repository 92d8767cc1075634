//! Tensors kept from forward for backward.

use std::sync::Arc;

use backfuse_core::{Error, Layout, Result};

use crate::{Context, Tensor};

/// Recipes may rest on recipes only this deep, which bounds the recursion of running and dropping them.
const DEEPEST_RECIPE: usize = 32;

type Compute = dyn Fn(&Context, &[Tensor]) -> Result<Tensor> + Send + Sync;

/// How to compute a storage again.
#[derive(Clone)]
pub(crate) struct Recipe {
    inputs: Vec<SavedTensor>,
    compute: Arc<Compute>,
    /// What `compute` must return, and the version at which the storage held that.
    layout: Layout,
    dtype: crate::DType,
    version: u64,
    depth: usize,
}

/// A tensor as forward saw it. The only way to read it checks that it has not changed since.
#[derive(Clone)]
pub struct SavedTensor(Kept);

#[derive(Clone)]
enum Kept {
    Value {
        tensor: Tensor,
        version: u64,
    },
    Recipe(Box<(Recipe, Layout)>),
    /// Only to be checked.
    Sealed(Box<SavedTensor>),
}

impl Tensor {
    /// Keeps this tensor for backward: its recipe if it has one, and otherwise its memory.
    #[inline]
    pub fn save(&self) -> SavedTensor {
        let version = self.version();
        SavedTensor(match self.storage.recipe.get() {
            Some(recipe) if recipe.version == version => {
                Kept::Recipe(Box::new((Recipe::clone(recipe), self.layout().clone())))
            }
            _ => Kept::Value { tensor: self.clone(), version },
        })
    }

    /// Computes a tensor that ops will not keep for backward: they run `compute` again instead. It must
    /// give the same values each time.
    pub fn recomputable(
        ctx: &Context,
        inputs: &[Tensor],
        compute: impl Fn(&Context, &[Tensor]) -> Result<Tensor> + Send + Sync + 'static,
    ) -> Result<Tensor> {
        let (saved, tensor) = (inputs.iter().map(Tensor::save).collect(), compute(ctx, inputs)?);
        tensor.set_recipe(saved, Arc::new(compute));
        Ok(tensor)
    }

    /// As [`Tensor::recomputable`], for a tensor that has just been computed from `inputs` in another way.
    pub fn recompute_with(
        &self,
        inputs: &[Tensor],
        compute: impl Fn(&Context, &[Tensor]) -> Result<Tensor> + Send + Sync + 'static,
    ) {
        self.set_recipe(inputs.iter().map(Tensor::save).collect(), Arc::new(compute));
    }

    fn set_recipe(&self, inputs: Vec<SavedTensor>, compute: Arc<Compute>) {
        let depth = 1 + inputs.iter().map(SavedTensor::depth).max().unwrap_or(0);
        // Every view of the storage will use the recipe, so the result must be all of it.
        if depth <= DEEPEST_RECIPE && self.is_exclusive() && self.numel() == self.storage.numel {
            let (layout, dtype, version) = (self.layout().clone(), self.dtype(), self.version());
            let _ =
                self.storage.recipe.set(Box::new(Recipe { inputs, compute, layout, dtype, version, depth }));
        }
    }
}

impl SavedTensor {
    /// Fails, naming `op`, if the tensor or what its recipe reads has been written since it was saved.
    #[inline]
    pub fn check(&self, op: &'static str) -> Result<()> {
        match &self.0 {
            Kept::Value { tensor, version } if tensor.version() == *version => Ok(()),
            Kept::Value { tensor, version } => Err(Error::Modified {
                op,
                shape: tensor.shape().to_vec(),
                expected: *version,
                found: tensor.version(),
            }),
            Kept::Recipe(kept) => kept.0.inputs.iter().try_for_each(|input| input.check(op)),
            Kept::Sealed(saved) => saved.check(op),
        }
    }

    /// The tensor, checked, and recomputed if need be.
    #[inline]
    pub fn get(&self, ctx: &Context, op: &'static str) -> Result<Tensor> {
        match &self.0 {
            Kept::Value { tensor, .. } => self.check(op).map(|()| tensor.clone()),
            Kept::Recipe(kept) => kept.0.run(ctx, op)?.with_layout(kept.1.clone()),
            Kept::Sealed(_) => Err(Error::argument(op, "saved", "from a watch", "one from `Tensor::save`")),
        }
    }

    pub(crate) fn sealed(self) -> SavedTensor {
        SavedTensor(Kept::Sealed(Box::new(self)))
    }

    fn depth(&self) -> usize {
        match &self.0 {
            Kept::Value { tensor, .. } => tensor.storage.recipe.get().map_or(0, |recipe| recipe.depth),
            Kept::Recipe(kept) => kept.0.depth,
            Kept::Sealed(saved) => saved.depth(),
        }
    }
}

impl Recipe {
    fn run(&self, ctx: &Context, op: &'static str) -> Result<Tensor> {
        let inputs = self.inputs.iter().map(|input| input.get(ctx, op)).collect::<Result<Vec<_>>>()?;
        let tensor = (self.compute)(ctx, &inputs)?;
        // Borrowed memory may lack the alignment that forward found.
        if *tensor.layout() != self.layout || tensor.dtype() != self.dtype || tensor.storage.borrowed {
            return Err(Error::argument(
                op,
                "recipe",
                format_args!("giving {tensor:?}"),
                "what it gave in forward",
            ));
        }
        Ok(tensor)
    }
}
