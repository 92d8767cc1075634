use backfuse::{
    AdamWOptions, Context, DType, Result, Scalar, Tensor, Var,
    ops::{
        elementwise::cast,
        optim::{State, adamw, reference},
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
        };
        all([
            base,
            Steps { count: 0, ..base },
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
        let case = move |(count, grad, lr, weight_decay, grad_scale, lr_on_device)| {
            shared(Steps { count, dtype, grad, lr, weight_decay, grad_scale, lr_on_device })
        };
        (size(300), same_or_f32(dtype), 1e-4..0.3f32, 0.0..0.5f32, 0.01..2.0f32, any::<bool>())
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
        for (step, grad) in inputs.iter().enumerate().skip(1) {
            adamw(&ctx, &weights, grad.value(), &state, &Scalar::Host(step as f32), &options)?;
        }
        Ok(vec![weights.into()])
    }

    fn reference(&self, inputs: &[Vec<Real>], _: &[Vec<Real>]) -> Expected {
        let weight = |at: usize| {
            let grads: Vec<_> = inputs[1..].iter().map(|grad| grad[at]).collect();
            reference::adamw(inputs[0][at], &grads, &self.options()).expect("host numbers")
        };
        Expected { outputs: vec![rounded((0..self.count).map(weight), self.dtype)], grads: Vec::new() }
    }
}
