//! Operators that follow a tensor of indices. The host never sees those, so a bad one is a device fault.

use std::sync::atomic::{AtomicU64, Ordering};

use super::axis_layout;
use super::number::*;
use crate::op::DType::*;
use crate::op::*;

const INDEX_DTYPES: &[DType] = &[I32, I64];

/// The values of `index`, which must all lie in `0..len`.
pub fn positions(index: &Tensor, len: usize) -> Result<Vec<usize>> {
    let indices = index.read::<i64>()?;
    if let Some(bad) = indices.iter().find(|&&i| !(0..len as i64).contains(&i)) {
        refuse!("{} holds {bad}, which is out of range for an axis of {len}", index.name);
    }
    Ok(indices.into_iter().map(|i| i as usize).collect())
}

/// The order in which `count` updates land: never the obvious one, and repeated only if `deterministic`.
fn arrival_order(count: usize, deterministic: bool) -> Vec<usize> {
    static CALLS: AtomicU64 = AtomicU64::new(1);
    const MIXER: u64 = 0x9e37_79b9_7f4a_7c15;
    let mut state = if deterministic { 0 } else { CALLS.fetch_add(1, Ordering::Relaxed) };
    let mut order: Vec<usize> = (0..count).collect();
    for last in 1..count {
        state = (state ^ state >> 29).wrapping_add(1).wrapping_mul(MIXER);
        order.swap(last, (state >> 32) as usize % (last + 1));
    }
    order
}

/// The runs of `size` bytes at the given places in `source`, end to end.
fn pick(source: &Tensor, size: usize, places: &[usize]) -> Result<Vec<u8>> {
    let (bytes, mut picked) = (source.read_bytes()?, Vec::with_capacity(places.len() * size));
    places.iter().for_each(|place| picked.extend_from_slice(&bytes[place * size..][..size]));
    Ok(picked)
}

/// Copies each run of `width` elements from `source` to its place in `target`.
fn put(target: &Out, source: &Tensor, width: usize, places: &[usize], deterministic: bool) -> Result {
    let (mut bytes, updates) = (target.read_bytes()?, source.read_bytes()?);
    let [half, size] = [width / 2, width].map(|count| count * target.dtype().size());
    // Cores that race for one place may each win a part of it.
    for part in [0..half, half..size].into_iter().filter(|part| !part.is_empty()) {
        for i in arrival_order(places.len(), deterministic) {
            bytes[places[i] * size..][part.clone()].copy_from_slice(&updates[i * size..][part.clone()]);
        }
    }
    target.write_bytes(&bytes)
}

/// The values of `target` after each run of `width` elements of `source`, in `order`, is merged into its place.
fn merged<T: Number>(
    target: &Tensor,
    source: &Tensor,
    width: usize,
    places: &[usize],
    order: impl IntoIterator<Item = usize>,
    merge: impl Fn(T, T) -> T,
) -> Result<Vec<T>> {
    let (mut values, updates) = (target.read::<T>()?, source.read::<T>()?);
    for i in order {
        let run = values[places[i] * width..][..width].iter_mut();
        run.zip(&updates[i * width..]).for_each(|(x, &update)| *x = merge(*x, update));
    }
    Ok(values)
}

/// An index that names a position along one axis for each element, as in `torch.gather`.
struct ElementIndex {
    index: Tensor,
    axis: usize,
    /// That of the indexed tensor.
    shape: Vec<usize>,
}

impl ElementIndex {
    fn new(indexed: &Tensor, dim: i64, index: Tensor) -> Result<Self> {
        let (axis, shape) = (axis_index(dim, indexed.rank())?, indexed.shape().to_vec());
        index.require_dtype(INDEX_DTYPES)?;
        let fits = index.rank() == shape.len()
            && (0..shape.len()).all(|other| other == axis || index.shape()[other] <= shape[other]);
        require!(fits, "an index of {:?} does not fit {shape:?} apart from dim {dim}", index.shape());
        Ok(Self { index, axis, shape })
    }

    /// The row-major place of each indexed element.
    fn places(&self) -> Result<Vec<usize>> {
        let mut starts = vec![0];
        for (axis, &size) in self.index.shape().iter().enumerate() {
            let step = if axis == self.axis { 0 } else { axis_layout(&self.shape, axis).1 };
            starts = starts.iter().flat_map(|start| (0..size).map(move |i| start + i * step)).collect();
        }
        let (len, step) = axis_layout(&self.shape, self.axis);
        Ok(positions(&self.index, len)?.into_iter().zip(starts).map(|(i, start)| start + i * step).collect())
    }
}

/// An index that lists whole slices across one axis, as in `torch.index_select`.
struct SliceIndex {
    index: Tensor,
    /// The product of the sizes before the axis.
    batches: usize,
    len: usize,
    /// The product of the sizes after the axis.
    width: usize,
}

impl SliceIndex {
    /// `slices` holds one slice of `indexed` for each index.
    fn new(indexed: &Tensor, dim: i64, index: Tensor, slices: &Tensor) -> Result<Self> {
        let (axis, mut shape) = (axis_index(dim, indexed.rank())?, indexed.shape().to_vec());
        let ((len, width), batches) = (axis_layout(&shape, axis), shape[..axis].iter().product());
        index.require_dtype(INDEX_DTYPES)?;
        require!(index.rank() <= 1, "index has shape {:?}, not rank 0 or 1", index.shape());
        match shape.get_mut(axis) {
            Some(size) => *size = index.numel(),
            None => require!(index.numel() == 1, "a tensor of rank 0 takes one index"),
        }
        slices.require_dtype(&[indexed.dtype()])?;
        slices.require_shape(&shape)?;
        Ok(Self { index, batches, len, width })
    }

    /// The row-major place of each indexed run of `width` elements.
    fn places(&self) -> Result<Vec<usize>> {
        let positions = positions(&self.index, self.len)?;
        Ok((0..self.batches).flat_map(|batch| positions.iter().map(move |i| batch * self.len + i)).collect())
    }
}

/// Our kernels read everything before they write, which would hide this race of a real one.
fn refuse_in_place(input: &Tensor, out: &Out) -> Result {
    require!(out.numel() == 0 || !out.is_same_view(input), "out is the tensor that is being indexed");
    Ok(())
}

/// With nothing to index, the vendor's operators succeed without looking at the indices or writing anything.
fn kernel_unless_empty(indexed: usize, run: impl Fn() -> Result + Send + Sync + 'static) -> Result<Kernel> {
    Ok(kernel(move || if indexed == 0 { Ok(()) } else { run() }))
}

operator!(
    fn aclnnGather(input: Tensor, dim: i64, index: Tensor, out: Out) {
        require!(
            index.numel() == 0 || input.numel() > 0,
            "there is nothing to gather from {:?}",
            input.shape()
        );
        out.require_dtype(&[input.dtype()])?;
        out.require_shape(index.shape())?;
        refuse_in_place(&input, &out)?;
        let index = ElementIndex::new(&input, dim, index)?;
        Ok(kernel(move || out.write_bytes(&pick(&input, input.dtype().size(), &index.places()?)?)))
    }

    /// `reduce` is 0 to replace, 1 to add and 2 to multiply.
    fn aclnnInplaceScatter(target: Out, dim: i64, index: Tensor, source: Tensor, reduce: i64) {
        require!((0..=2).contains(&reduce), "reduce is {reduce}, not 0, 1 or 2");
        source.require_dtype(&[target.dtype()])?;
        require!(source.rank() == index.rank(), "source and index differ in rank");
        let mut sizes = index.shape().iter().enumerate();
        let source = sizes.try_fold(source, |source, (axis, &size)| source.narrow(axis, 0, size))?;
        let (index, deterministic) = (ElementIndex::new(&target, dim, index)?, deterministic());
        kernel_unless_empty(target.numel(), move || {
            let places = index.places()?;
            if reduce == 0 {
                return put(&target, &source, 1, &places, deterministic);
            }
            with_number!(target.dtype(), |T| {
                let merge = |x: T, update| if reduce == 1 { x.plus(update) } else { x.times(update) };
                target.write(&merged(&target, &source, 1, &places, 0..places.len(), merge)?)
            })
        })
    }

    fn aclnnIndexSelect(input: Tensor, dim: i64, index: Tensor, out: Out) {
        refuse_in_place(&input, &out)?;
        let index = SliceIndex::new(&input, dim, index, &out)?;
        let size = index.width * input.dtype().size();
        kernel_unless_empty(input.numel(), move || out.write_bytes(&pick(&input, size, &index.places()?)?))
    }

    fn aclnnInplaceIndexCopy(target: Out, dim: i64, index: Tensor, source: Tensor) {
        let (index, deterministic) = (SliceIndex::new(&target, dim, index, &source)?, deterministic());
        kernel_unless_empty(target.numel(), move || {
            put(&target, &source, index.width, &index.places()?, deterministic)
        })
    }

    /// Adds into `target` itself, unless the vendor happens to work on a copy, and then copies to `out`.
    fn aclnnIndexAdd(target: Out, dim: i64, index: Tensor, source: Tensor, alpha: Scalar, out: Out) {
        out.require_like(&target)?;
        let (index, deterministic) = (SliceIndex::new(&target, dim, index, &source)?, deterministic());
        let works_on_copy = !target.is_contiguous() || target.dtype() == BF16 && dim != 0;
        kernel_unless_empty(target.numel(), move || {
            let places = index.places()?;
            let order =
                if deterministic { (0..places.len()).collect() } else { arrival_order(places.len(), false) };
            with_number!(target.dtype(), |T| {
                let alpha = alpha.get::<T>();
                let add = |x: T, update: T| x.plus(update.times(alpha));
                let sums = merged(&target, &source, index.width, &places, order, add)?;
                if !works_on_copy && !target.is_same_view(&out) {
                    target.write(&sums)?;
                }
                out.write(&sums)
            })
        })
    }
);
