//! The formula in f64.

use backfuse_tensor::{DType, Real};

/// The rows of `table [.., width]` that `ids` name.
pub fn lookup(table: &[Real], width: usize, ids: &[usize]) -> Vec<Real> {
    ids.iter().flat_map(|&id| &table[id * width..][..width]).copied().collect()
}

/// `main_grad [.., width]`, of `dtype`, with each token's row of `out_grad` added to its id's row, unless
/// that is the `padding` row.
pub fn grad_add(
    main_grad: &[Real],
    width: usize,
    (ids, padding): (&[usize], Option<usize>),
    out_grad: &[Real],
    dtype: DType,
) -> Vec<Real> {
    let mut terms: Vec<_> = main_grad.iter().map(|&before| vec![before]).collect();
    for (token, &id) in ids.iter().enumerate().filter(|&(_, &id)| Some(id) != padding) {
        (0..width).for_each(|col| terms[id * width + col].push(out_grad[token * width + col]));
    }
    let total = |terms: Vec<Real>| match terms[..] {
        [untouched] => untouched,
        _ => Real::sum_in_order(terms).rounded(dtype),
    };
    terms.into_iter().map(total).collect()
}
