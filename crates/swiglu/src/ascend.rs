use backfuse_aclnn::{
    Array, Queue,
    operators::{Gelu, Mul, Silu, SiluBackward, SwiGlu, SwiGluGrad},
};
use backfuse_tensor::{DType, Result, Tensor};

use crate::{Activation, Input, Options, Pass};

pub(crate) fn run(queue: Queue<'_>, pass: &Pass) -> Result<()> {
    let ([rows, width], [to_first, to_second, out]) =
        (pass.shape, pass.outputs.each_ref().map(Option::as_ref));
    let (first, second) = pass.input.parts();
    if matches!(pass.input, Input::Packed(_))
        && pass.options.is_plain()
        && SwiGlu::is_usable()
        && SwiGluGrad::is_usable()
    {
        return queue.blocks(&[rows], width).iter().try_for_each(|block| {
            let part = |tensor| queue.array(tensor).block(block);
            out.iter().try_for_each(|out| SwiGlu::run(queue, &part(first), 1, &part(out)))?;
            let mut backward = pass.upstream.iter().zip(to_first);
            backward.try_for_each(|(upstream, grad)| {
                SwiGluGrad::run(queue, &part(upstream), &part(first), 1, &part(grad))
            })
        });
    }
    queue.blocks(&pass.shape, 1).iter().try_for_each(|block| {
        let members = |first: Option<&Tensor>, second| {
            let member = |which: usize| match pass.input {
                Input::Separate(..) => queue.optional([first, second][which]),
                Input::Packed(_) => queue.optional(first).map(|both| both.narrow(1, which * width, width)),
                Input::Interleaved(_) => queue.optional(first).map(|both| both.slice(1, which, width, 2)),
            };
            [0, 1].map(|which| member(which).map(|member| member.block(block)))
        };
        let [gate, up] = members(Some(first), second).map(|member| member.expect("an input has both"));
        let part = Part { gate, up, options: pass.options, separate: second.is_some() };
        out.iter().try_for_each(|out| part.forward(&queue.array(out).block(block)))?;
        let upstream = queue.optional(pass.upstream.as_ref());
        upstream
            .map_or(Ok(()), |upstream| part.backward(&upstream.block(block), members(to_first, to_second)))
    })
}

struct Part<'a> {
    gate: Array<'a>,
    up: Array<'a>,
    options: Options,
    /// Whether each step is rounded.
    separate: bool,
}

impl<'a> Part<'a> {
    fn forward(&self, out: &Array<'a>) -> Result<()> {
        if let Some(activation) = self.vendors_activation() {
            return Mul::run(out.queue(), &activation, &self.up, out);
        }
        let (x, open) = self.opening(&self.multiplied_gate());
        let product = self.step(x * open) * self.limited_up();
        out.assign(match self.options.down_multiplier {
            1.0 => product,
            multiplier => self.step(product) * multiplier,
        })
    }

    fn backward(&self, upstream: &Array<'a>, [to_gate, to_up]: [Option<Array<'a>>; 2]) -> Result<()> {
        let (queue, options, dtype) = (upstream.queue(), self.options, upstream.dtype());
        // The vendor's form rounds the product of `upstream` and `up`, which could leave f16's range. Its
        // documents disagree on which GELU its backward is for.
        let is_fused = options.is_plain() && dtype != DType::F16 && SiluBackward::is_usable();
        if let Some(activation) = is_fused.then(|| self.vendors_activation()).flatten() {
            to_up.iter().try_for_each(|to_up| Mul::run(queue, upstream, &activation, to_up))?;
            return to_gate.iter().try_for_each(|to_gate| {
                let by_up =
                    queue.produce(upstream.shape(), dtype, |out| Mul::run(queue, upstream, &self.up, out));
                SiluBackward::run(queue, &by_up, &self.gate, to_gate)
            });
        }
        let upstream = match options.down_multiplier {
            1.0 => upstream.wide(),
            multiplier => (upstream * multiplier).rounded(dtype),
        };
        let gate = self.multiplied_gate();
        let (x, open) = self.opening(&gate);
        let stopped = |grad: Array<'a>, size: &dyn Fn() -> Array<'a>| {
            options.limit.iter().fold(grad, |grad, &limit| size().is_above(limit).choose(0.0, grad))
        };
        if let Some(to_gate) = to_gate {
            let [linear, cubic] = options.coefficients();
            let closing = -&open + 1.0;
            let closing =
                if cubic == 0.0 { closing * linear } else { closing * (&x * &x * (3.0 * cubic) + linear) };
            let slope = &open * (&x * closing + 1.0) * options.gate_multiplier;
            to_gate.assign(stopped(&upstream * slope * self.limited_up(), &|| gate.clone()))?;
        }
        to_up.map_or(Ok(()), |to_up| {
            let activation =
                if options.activation == Activation::GeluTanh { self.step(x * open) } else { x * open };
            to_up.assign(stopped(upstream * activation, &|| self.up.abs()))
        })
    }

    /// Rounded to the inputs' dtype, if the options are those of an operator.
    fn vendors_activation(&self) -> Option<Array<'a>> {
        let (queue, gate) = (self.gate.queue(), &self.gate);
        let run = match self.options {
            Options::SWIGLU if self.separate && Silu::is_usable() => Silu::run,
            Options::GEGLU if self.separate && Gelu::is_usable() => Gelu::run,
            _ => return None,
        };
        Some(queue.produce(gate.shape(), gate.dtype(), |out| run(queue, gate, out)))
    }

    fn multiplied_gate(&self) -> Array<'a> {
        &self.gate * self.options.gate_multiplier
    }

    /// The limited gate, and the sigmoid that multiplies it.
    fn opening(&self, gate: &Array<'a>) -> (Array<'a>, Array<'a>) {
        let x = gate.clamp(f32::NEG_INFINITY, self.options.limit.unwrap_or(f32::INFINITY));
        let [linear, cubic] = self.options.coefficients();
        let open = if cubic == 0.0 { &x * linear } else { &x * (&x * &x * cubic + linear) }.sigmoid();
        (x, open)
    }

    fn limited_up(&self) -> Array<'a> {
        let limit = self.options.limit.unwrap_or(f32::INFINITY);
        let up = self.up.clamp(-limit, limit);
        if self.options.up_offset == 0.0 { up } else { up + self.options.up_offset }
    }

    fn step(&self, values: Array<'a>) -> Array<'a> {
        if self.separate { values.rounded(self.gate.dtype()) } else { values }
    }
}
