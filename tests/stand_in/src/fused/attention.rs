//! Flash attention. The cube unit multiplies in the inputs' dtype, so weights are rounded on the way.

use std::ops::Range;

use super::attention_mask::{HIDDEN, LoadedMask, Mask};
use super::gemm::{Matrices, Matrix, add_product, blocks, product};
use super::require_null;
use super::sum::{dot, in_order_of_arrival, sum};
use crate::op::*;

/// For the batch, heads, sequence and head size.
const LIMITS: [usize; 4] = [2 << 20, 256, 1 << 20, 768];
/// Each statistic is stored eight times, and the gradient uses all eight.
const COPIES: usize = 8;
const BLOCK: usize = 192;
const HANDLES_BLIND_QUERIES: i64 = 2;

operator!(
    fn aclnnFlashAttentionScore(
        query: Tensor,
        key: Tensor,
        value: Tensor,
        real_shift: Option<Tensor>,
        drop_mask: Option<Tensor>,
        padding_mask: Option<Tensor>,
        atten_mask: Option<Tensor>,
        prefix: Option<Vec<i64>>,
        scale: f64,
        keep_prob: f64,
        pre_tokens: i64,
        next_tokens: i64,
        head_num: i64,
        layout: String,
        inner_precise: i64,
        sparse_mode: i64,
        softmax_max_out: Out,
        softmax_sum_out: Out,
        softmax_out: Option<Out>,
        attention_out: Out,
    ) {
        require_null!(real_shift, drop_mask, padding_mask, prefix);
        require_unused(softmax_out.as_deref())?;
        let order = order_of_bnsd(&layout, &[&query, &key, &value, &attention_out])?;
        let options = Options { scale, keep_prob, window: [pre_tokens, next_tokens], head_num, sparse_mode };
        let attention =
            Attention::new([query, key, value].map(|tensor| tensor.permute(&order)), atten_mask, options)?;
        let out = attention_out.permute(&order);
        attention.check_results(&out, [&softmax_max_out, &softmax_sum_out])?;
        require!((0..=2).contains(&inner_precise), "innerPrecise {inner_precise} does not exist");
        let zeroes_blind_queries = inner_precise == HANDLES_BLIND_QUERIES || attention.mask.blinds_a_query();
        Ok(kernel(move || {
            attention.forward(zeroes_blind_queries, &out, [&softmax_max_out, &softmax_sum_out])
        }))
    }

    fn aclnnFlashAttentionScoreGrad(
        query: Tensor,
        key: Tensor,
        value: Tensor,
        dy: Tensor,
        pse_shift: Option<Tensor>,
        drop_mask: Option<Tensor>,
        padding_mask: Option<Tensor>,
        atten_mask: Option<Tensor>,
        softmax_max: Tensor,
        softmax_sum: Tensor,
        softmax_in: Option<Tensor>,
        attention_in: Tensor,
        prefix: Option<Vec<i64>>,
        scale: f64,
        keep_prob: f64,
        pre_tokens: i64,
        next_tokens: i64,
        head_num: i64,
        layout: String,
        _inner_precise: i64,
        sparse_mode: i64,
        dq_out: Out,
        dk_out: Out,
        dv_out: Out,
        dpse_out: Option<Out>,
    ) {
        require_null!(pse_shift, drop_mask, padding_mask, prefix);
        require_unused(softmax_in.as_ref())?;
        require_unused(dpse_out.as_deref())?;
        dy.require_like(&attention_in)?;
        dq_out.require_like(&query)?;
        dk_out.require_like(&key)?;
        dv_out.require_like(&value)?;
        let order = order_of_bnsd(&layout, &[&query, &key, &value, &attention_in])?;
        let options = Options { scale, keep_prob, window: [pre_tokens, next_tokens], head_num, sparse_mode };
        let attention =
            Attention::new([query, key, value].map(|tensor| tensor.permute(&order)), atten_mask, options)?;
        let (dy, y) = (dy.permute(&order), attention_in.permute(&order));
        attention.check_results(&y, [&softmax_max, &softmax_sum])?;
        let (outs, is_deterministic) =
            ([dq_out, dk_out, dv_out].map(|out| out.permute(&order)), deterministic());
        Ok(kernel(move || attention.backward(&dy, &y, [&softmax_max, &softmax_sum], &outs, is_deterministic)))
    }
);

fn require_unused(reserved: Option<&Tensor>) -> Result {
    match reserved {
        Some(tensor) if tensor.numel() > 0 => {
            refuse!("{} is reserved: pass NULL or an empty tensor", tensor.name)
        }
        _ => Ok(()),
    }
}

/// The permutation that views `tensors` as BNSD.
fn order_of_bnsd(layout: &str, tensors: &[&Tensor]) -> Result<[usize; 4]> {
    tensors.iter().try_for_each(|tensor| tensor.dims::<4>().map(drop))?;
    match layout {
        "BNSD" => Ok([0, 1, 2, 3]),
        "BSND" => Ok([0, 2, 1, 3]),
        _ => refuse!("the stand-in lacks the layout {layout:?}"),
    }
}

struct Options {
    scale: f64,
    keep_prob: f64,
    window: [i64; 2],
    head_num: i64,
    sparse_mode: i64,
}

/// What both directions share, viewed as BNSD.
struct Attention {
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Mask,
    scale: f32,
}

impl Attention {
    fn new([query, key, value]: [Tensor; 3], mask: Option<Tensor>, options: Options) -> Result<Self> {
        require!(options.keep_prob == 1.0, "the stand-in lacks dropout");
        query.require_dtype(DType::FLOATS)?;
        for tensor in [&query, &key, &value] {
            tensor.require_dtype(&[query.dtype()])?;
            let fits = tensor.shape().iter().zip(LIMITS).all(|(size, limit)| (1..=limit).contains(size));
            require!(fits, "{} as BNSD is {:?}: empty or beyond {LIMITS:?}", tensor.name, tensor.shape());
        }
        let ([batch, heads, queries, size], [_, key_heads, keys, value_size]) =
            (query.dims()?, value.dims()?);
        key.require_shape(&[batch, key_heads, keys, size])?;
        value.require_shape(&[batch, key_heads, keys, value_size.min(size)])?;
        require!(options.head_num == heads as i64, "headNum is {}, but query has {heads}", options.head_num);
        require!(heads.is_multiple_of(key_heads), "{heads} heads cannot share {key_heads} key heads");
        let mask = Mask::new(mask, options.sparse_mode, options.window, [batch, heads, queries, keys])?;
        Ok(Self { query, key, value, mask, scale: options.scale as f32 })
    }

    fn check_results(&self, y: &Tensor, statistics: [&Tensor; 2]) -> Result {
        let [batch, heads, queries, _] = self.query.dims()?;
        y.require_dtype(&[self.query.dtype()])?;
        y.require_shape(&[batch, heads, queries, self.value.shape()[3]])?;
        statistics.iter().try_for_each(|tensor| {
            tensor.require_dtype(&[DType::F32])?;
            tensor.require_shape(&[batch, heads, queries, COPIES])
        })
    }

    fn load(&self) -> Result<Operands<'_>> {
        Ok(Operands {
            query: Matrices::read(&self.query)?,
            key: Matrices::read(&self.key)?,
            value: Matrices::read(&self.value)?,
            mask: self.mask.load()?,
            scale: self.scale,
            heads_per_key: self.query.shape()[1] / self.key.shape()[1],
        })
    }

    /// Blocks of queries in every head, each with the keys in its window.
    fn tiles(&self, height: usize) -> impl Iterator<Item = Tile> {
        let shape = self.query.shape();
        (0..shape[0] * shape[1]).flat_map(move |head| {
            blocks(0..shape[2], height).map(move |queries| Tile {
                head,
                keys: self.mask.keys_for(&queries),
                queries,
            })
        })
    }

    fn forward(&self, zeroes_blind_queries: bool, out: &Out, [max_out, sum_out]: [&Out; 2]) -> Result {
        let (operands, dtype, value_size) = (self.load()?, self.query.dtype(), self.value.shape()[3]);
        let (mut y, mut maxima, mut sums) = (Vec::with_capacity(out.numel()), Vec::new(), Vec::new());
        for tile in self.tiles(BLOCK) {
            let (mut weights, first_row) = (operands.scores(&tile), sums.len());
            for row in 0..tile.queries.len() {
                let weights = &mut weights[row * tile.keys.len()..][..tile.keys.len()];
                let max = weights.iter().copied().fold(HIDDEN, f32::max);
                // The largest maximum makes every weight zero, in the gradient too.
                let is_zeroed = zeroes_blind_queries && weights.iter().all(|&score| score == HIDDEN);
                let max = if is_zeroed { f32::MAX } else { max };
                weights.iter_mut().for_each(|score| *score = (*score - max).exp());
                maxima.push([max; COPIES]);
                sums.push([if is_zeroed { 1.0 } else { sum(weights, |weight| weight) }; COPIES]);
                weights.iter_mut().for_each(|weight| *weight = dtype.round(*weight));
            }
            let totals = product(tile.matrix(&weights), operands.values(&tile));
            for (totals, sum) in totals.chunks(value_size).zip(&sums[first_row..]) {
                y.extend(totals.iter().map(|total| total / sum[0]));
            }
        }
        max_out.write(maxima.as_flattened())?;
        sum_out.write(sums.as_flattened())?;
        out.write(&y)
    }

    fn backward(
        &self,
        dy: &Tensor,
        y: &Tensor,
        [max, sum]: [&Tensor; 2],
        outs: &[Out; 3],
        is_deterministic: bool,
    ) -> Result {
        let (operands, dtype) = (self.load()?, self.query.dtype());
        let ([_, _, queries, size], [_, _, keys, value_size]) = (self.query.dims()?, self.value.dims()?);
        let (dy, y, maxima, sums) =
            (dy.read::<f32>()?, y.read::<f32>()?, max.read::<f32>()?, sum.read::<f32>()?);
        let baselines: Vec<f32> =
            dy.chunks(value_size).zip(y.chunks(value_size)).map(|(dy, y)| dot(dy, y)).collect();
        let [mut dq, mut dk, mut dv] = outs.each_ref().map(|out| vec![0.0; out.numel()]);

        // Even short sequences get three pieces a side, the fewest whose order shows in a sum.
        let [height, width] = [queries, keys].map(|length| (length / 3).clamp(1, BLOCK));
        let tiles = self
            .tiles(height)
            .flat_map(|tile| blocks(tile.keys.clone(), width).map(move |keys| Tile { keys, ..tile.clone() }));
        for tile in in_order_of_arrival(tiles, is_deterministic) {
            let first_query = tile.head * queries + tile.queries.start;
            let first_key = tile.head / operands.heads_per_key * keys + tile.keys.start;
            let dy = Matrix::dense(&dy[first_query * value_size..], tile.queries.len(), value_size);
            let (mut weights, mut grads) =
                (operands.scores(&tile), product(dy, operands.values(&tile).transposed()));
            let rows = weights.chunks_mut(tile.keys.len()).zip(grads.chunks_mut(tile.keys.len()));
            for ((weights, grads), query) in rows.zip(first_query..) {
                for ((weight, grad), key) in weights.iter_mut().zip(grads).zip(tile.keys.clone()) {
                    let copy = query * COPIES + key % COPIES;
                    let probability = (*weight - maxima[copy]).exp() / sums[copy];
                    *grad = dtype.round(probability * (*grad - baselines[query]));
                    *weight = dtype.round(probability);
                }
            }
            add_product(&mut dq[first_query * size..], tile.matrix(&grads), operands.keys(&tile));
            add_product(
                &mut dk[first_key * size..],
                tile.matrix(&grads).transposed(),
                operands.queries(&tile),
            );
            add_product(&mut dv[first_key * value_size..], tile.matrix(&weights).transposed(), dy);
        }
        dq.iter_mut().chain(&mut dk).for_each(|grad| *grad *= self.scale);
        outs.iter().zip([dq, dk, dv]).try_for_each(|(out, grads)| out.write(&grads))
    }
}

/// A rectangle of one head's scores. `head` counts through the whole batch.
#[derive(Clone)]
struct Tile {
    head: usize,
    queries: Range<usize>,
    keys: Range<usize>,
}

impl Tile {
    fn matrix<'a>(&self, values: &'a [f32]) -> Matrix<'a> {
        Matrix::dense(values, self.queries.len(), self.keys.len())
    }
}

struct Operands<'a> {
    query: Matrices,
    key: Matrices,
    value: Matrices,
    mask: LoadedMask<'a>,
    scale: f32,
    heads_per_key: usize,
}

impl Operands<'_> {
    fn queries(&self, tile: &Tile) -> Matrix<'_> {
        self.query.get(tile.head).rows(&tile.queries)
    }

    fn keys(&self, tile: &Tile) -> Matrix<'_> {
        self.key.get(tile.head / self.heads_per_key).rows(&tile.keys)
    }

    fn values(&self, tile: &Tile) -> Matrix<'_> {
        self.value.get(tile.head / self.heads_per_key).rows(&tile.keys)
    }

    fn scores(&self, tile: &Tile) -> Vec<f32> {
        let mut scores = product(self.queries(tile), self.keys(tile).transposed());
        scores.iter_mut().for_each(|score| *score *= self.scale);
        for (row, query) in scores.chunks_mut(tile.keys.len().max(1)).zip(tile.queries.clone()) {
            self.mask.hide(row, tile.head, query, &tile.keys);
        }
        scores
    }
}
