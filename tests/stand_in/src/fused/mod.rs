//! The fused operators.
