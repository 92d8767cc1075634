//! Each op's options and tensors, from Python's form to its crate's.

mod attention;
mod embedding;
mod experts;
mod glu;
mod losses;
mod matmul;
mod norms;
mod optim;
mod rope;

use pyo3::{exceptions::PyKeyError, prelude::*};

use crate::call::{Call, Outcome};

type Op = fn(&Call<'_>) -> PyResult<Outcome>;

const OPS: &[(&str, Op)] = &[
    ("rms_norm", norms::rms_norm),
    ("add_rms_norm", norms::add_rms_norm),
    ("gated_rms_norm", norms::gated_rms_norm),
    ("layer_norm", norms::layer_norm),
    ("rope", rope::rope),
    ("rms_norm_rope", rope::rms_norm_rope),
    ("rope_tables", rope::tables),
    ("patch_rope_tables", rope::patch_tables),
    ("merge_rope_streams", rope::merge_streams),
    ("swiglu", glu::swiglu),
    ("glu_linear", glu::glu_linear),
    ("sdpa", attention::sdpa),
    ("sequences", attention::sequences),
    ("cross_entropy", losses::cross_entropy),
    ("cross_entropy_backward_from_softmax", losses::backward_from_softmax),
    ("linear_cross_entropy", losses::linear_cross_entropy),
    ("linear_log_probs", losses::linear_log_probs),
    ("l1_loss", losses::l1_loss),
    ("embedding", embedding::embedding),
    ("embed_grad_add", embedding::embed_grad_add),
    ("round_to_integers", embedding::round_to_integers),
    ("route", experts::route),
    ("dispatch", experts::dispatch),
    ("permute_tokens", experts::permute_tokens),
    ("grouped_matmul", experts::grouped_matmul),
    ("unpermute_tokens", experts::unpermute_tokens),
    ("matmul", matmul::matmul),
    ("adamw", optim::adamw),
];

pub fn find(name: &str) -> PyResult<(&'static str, Op)> {
    OPS.iter().find(|(known, _)| *known == name).copied().ok_or_else(|| PyKeyError::new_err(name.to_owned()))
}
