use std::sync::Arc;

use backfuse_tensor::{Context, Device, Result, Tensor};

use crate::{
    Gradient, Var,
    graph::Backward,
    record::{edges, link},
};

/// `parts` end to end along `axis`. They have one dtype, and the same lengths on every other axis.
///
/// ```
/// # use backfuse::{Device::Cpu, *};
/// let a = Var::from_slice(&[1.0f32, 2.0], &[2], Cpu)?;
/// let b = Var::from_slice(&[3.0f32], &[1], Cpu)?;
/// assert_eq!(concat(&[&a, &b], 0)?.value().to_f32_vec()?, [1.0, 2.0, 3.0]);
/// # Ok::<(), Error>(())
/// ```
pub fn concat(parts: &[&Var], axis: usize) -> Result<Var> {
    let ctx = Context::current(parts.first().map_or(Device::Cpu, |part| part.device()))?;
    let edges = edges("concat", parts)?;
    let joined =
        backfuse_elementwise::concat(&ctx, &Vec::from_iter(parts.iter().map(|part| part.value())), axis)?;
    let Some(edges) = edges else { return Ok(joined.into()) };
    let split = Split { axis, lens: parts.iter().map(|part| part.shape()[axis]).collect() };
    let [joined] = link("concat", parts, edges, [joined], Arc::new(split));
    Ok(joined)
}

struct Split {
    axis: usize,
    lens: Vec<usize>,
}

impl Backward for Split {
    fn check(&self, _: &'static str) -> Result<()> {
        Ok(())
    }

    fn run(
        &self,
        _: &Context,
        upstream: &[Option<Tensor>],
        gradients: &mut Vec<Option<Gradient>>,
    ) -> Result<()> {
        let (upstream, mut start) = (upstream[0].as_ref().expect("the only output was used"), 0);
        for &len in &self.lens {
            gradients.push(Some(upstream.narrow(self.axis, start, len)?.into()));
            start += len;
        }
        Ok(())
    }
}
