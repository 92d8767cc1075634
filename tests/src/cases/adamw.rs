use backfuse::{
    AdamWOptions, Context, DType, Result, Scalar, Tensor, Var,
    ops::{
        elementwise::{cast, full},
        optim::{Clipping, State, adamw, adamw_and_zero_grad, clip, reference},
    },
};
use backfuse_core::Real;
use proptest::prelude::*;

use super::{same_or_f32, size};
use crate::{
    Case, Expected, Fill, Op, Operand,
    case::{all, rounded, shared},
};

const STEPS: usize = 3;

/// Long gradients are above it, and short ones below.
const LARGEST_NORM: f32 = 8.0;

pub const OP: Op = Op {
    name: "adamw",
    cases: |dtype| {
        let base = Steps {
            count: 37,
            dtype,
            grad: dtype,
            lr: 0.1,
            weight_decay: 0.01,
            grad_scale: 1.0,
            lr_on_device: false,
            clipped: false,
        };
        all([
            base,
            Steps { count: 0, ..base },
            Steps { clipped: true, ..base },
            Steps { count: 70_001, grad: DType::F32, grad_scale: 0.25, clipped: true, ..base },
            Steps {
                count: 70_001,
                grad: DType::F32,
                weight_decay: 0.5,
                grad_scale: 1e-7,
                lr_on_device: true,
                ..base
            },
        ])
    },
    arbitrary: |dtype| {
        let case = move |(count, grad, lr, weight_decay, grad_scale, lr_on_device, clipped)| {
            shared(Steps { count, dtype, grad, lr, weight_decay, grad_scale, lr_on_device, clipped })
        };
        (size(300), same_or_f32(dtype), 1e-4..0.3f32, 0.0..0.5f32, 0.01..2.0f32, any::<bool>(), any::<bool>())
            .prop_map(case)
            .boxed()
    },
    ..Op::SMALL
};

#[derive(Clone, Copy, Debug)]
struct Steps {
    count: usize,
    dtype: DType,
    grad: DType,
    lr: f32,
    weight_decay: f32,
    grad_scale: f32,
    lr_on_device: bool,
    /// Each step is clipped, zeroes its gradient, and follows one that must be skipped.
    clipped: bool,
}

impl Steps {
    fn options(&self) -> AdamWOptions {
        AdamWOptions {
            lr: self.lr.into(),
            weight_decay: self.weight_decay,
            grad_scale: self.grad_scale.into(),
            ..Default::default()
        }
    }
}

impl Case for Steps {
    fn operands(&self) -> Vec<Operand> {
        (0..=STEPS)
            .map(|input| {
                Operand::fixed(
                    &[self.count],
                    if input == 0 { self.dtype } else { self.grad },
                    Fill::Normal(1.0),
                )
            })
            .collect()
    }

    fn run(&self, inputs: &[Var]) -> Result<Vec<Var>> {
        let (ctx, mut options) = (Context::current(inputs[0].device())?, self.options());
        if self.lr_on_device {
            options.lr = Tensor::from_slice(&[self.lr], &[], ctx.device())?.into();
        }
        let weights = cast(&ctx, inputs[0].value(), self.dtype)?;
        let state = State::new(&ctx, &weights)?;
        let mut outputs = vec![weights.clone()];
        for (step, grad) in inputs.iter().enumerate().skip(1) {
            let (step, grad) = (Scalar::Host(step as f32), grad.value());
            if !self.clipped {
                adamw(&ctx, &weights, grad, &state, &step, &options)?;
                continue;
            }
            let spoilt = full(
                &ctx,
                grad.shape(),
                self.grad,
                if outputs.len() == 1 { f32::NAN } else { f32::INFINITY },
            )?;
            let grad = cast(&ctx, grad, self.grad)?;
            for grad in [&spoilt, &grad] {
                let Clipping { grad_scale, taken, .. } = clip(&ctx, grad, &options.grad_scale, LARGEST_NORM)?;
                let options = AdamWOptions { grad_scale: grad_scale.into(), ..options.clone() };
                adamw_and_zero_grad(&ctx, &weights, grad, &state, &step, &options)?;
                outputs.extend([grad.clone(), taken]);
            }
        }
        Ok(outputs.into_iter().map(Var::from).collect())
    }

    fn reference(&self, inputs: &[Vec<Real>], _: &[Vec<Real>]) -> Expected {
        let mut grads = inputs[1..].to_vec();
        if self.clipped {
            grads.iter_mut().for_each(|grad| reference::clip(grad, self.grad_scale, LARGEST_NORM));
        }
        let weight = |at: usize| {
            let grads: Vec<_> = grads.iter().map(|grad| grad[at]).collect();
            reference::adamw(inputs[0][at], &grads, &self.options()).expect("host numbers")
        };
        let mut outputs = vec![rounded((0..self.count).map(weight), self.dtype)];
        for is_finite in [self.count == 0, true].repeat(if self.clipped { STEPS } else { 0 }) {
            outputs.extend([vec![Real::exact(0.0); self.count], vec![Real::exact(is_finite)]]);
        }
        Expected { outputs, grads: Vec::new() }
    }
}
