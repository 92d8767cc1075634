//! The building blocks: elementwise operators, reductions and indexing.
