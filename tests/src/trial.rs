//! Running a case on a device and setting the results beside the reference.

use std::{ops::Range, sync::Arc};

use backfuse::{
    BackwardOptions, Context, DType, Device, Error, Result, Tensor, Var, ascend::usage, no_grad,
    ops::elementwise,
};
use backfuse_core::Real;
use rand::{RngExt, SeedableRng};
use rand_pcg::Pcg64Mcg;

use crate::{Arrangement, Case, Comparison, Expected, Fill, Operand, case::rounded};

/// A case, and the seed of everything else about it.
#[derive(Clone, Debug)]
pub struct Trial {
    /// The case.
    pub case: Arc<dyn Case>,
    /// Seeds the data.
    pub seed: u64,
    /// Whether the seed also picks each tensor's strides and freezes some inputs.
    pub varied: bool,
}

/// A case's inputs and upstream gradients on a device.
pub struct Instance {
    case: Arc<dyn Case>,
    operands: Vec<Operand>,
    /// The inputs.
    pub inputs: Vec<Var>,
    /// One for each output.
    pub upstream: Vec<Tensor>,
}

impl Trial {
    /// Makes the tensors. Unless the trial is varied, they lie as in a model.
    pub fn instance(&self, device: Device) -> Result<Instance> {
        self.make(device, Arrangement::TokenMajor, false)
    }

    /// As [`Trial::instance`], where the first input lies as `first` says, and large ones [repeat](Operand::repeats).
    pub fn instance_to_time(&self, device: Device, first: Arrangement) -> Result<Instance> {
        self.make(device, first, device == Device::Cpu)
    }

    fn make(&self, device: Device, first: Arrangement, repeats: bool) -> Result<Instance> {
        let (mut random, mut first) = (Pcg64Mcg::seed_from_u64(self.seed), Some(first));
        let mut make = |operand: &Operand| {
            let arrangement = if self.varied {
                Arrangement::ALL[random.random_range(0..Arrangement::ALL.len())]
            } else {
                first.take().unwrap_or(Arrangement::TokenMajor)
            };
            let frozen = self.varied && random.random_ratio(1, 5);
            let operand = Operand { repeats, ..operand.clone() };
            Ok((operand.make(device, arrangement, random.random())?, operand.differentiable && !frozen))
        };
        let (operands, mut inputs) = (self.case.operands(), Vec::new());
        for operand in &operands {
            let (tensor, trainable) = make(operand)?;
            inputs.push(if trainable { Var::from(tensor).trainable()? } else { tensor.into() });
        }
        let outputs: Vec<_> = no_grad(|| self.case.run(&inputs))?
            .into_iter()
            .map(|output| {
                Operand::normal(
                    output.shape(),
                    if output.dtype().is_float() { output.dtype() } else { DType::F32 },
                )
            })
            .collect();
        let upstream = outputs.iter().map(|output| Ok(make(output)?.0)).collect::<Result<_>>()?;
        let instance = Instance { case: self.case.clone(), operands, inputs, upstream };
        instance.reset_grads().map(|()| instance)
    }

    /// Checks every element of every output and gradient, and that no tensor of the caller's changed.
    pub fn compare(&self, device: Device) -> Result<Vec<Comparison>> {
        let instance = self.instance(device)?;
        let given = || {
            instance
                .inputs
                .iter()
                .map(Var::value)
                .chain(&instance.upstream)
                .map(values)
                .collect::<Result<Vec<_>>>()
        };
        let before = given()?;
        let whole = vec![Vec::new(); instance.inputs.len()];
        let mut comparisons =
            instance.compare_part(&*self.case, &whole, &vec![Some(Vec::new()); instance.upstream.len()])?;
        for (index, (got, before)) in given()?.into_iter().zip(before).enumerate() {
            comparisons.push(Comparison::new(format!("untouched {index}"), got, exact(before)));
        }
        Ok(comparisons)
    }
}

impl Instance {
    /// Forward, then backward from the upstream gradients. Returns what `keep` makes of the outputs.
    pub fn run<T>(&self, keep: impl FnOnce(&[Var]) -> Result<T>) -> Result<T> {
        self.differentiate(self.case.run(&self.inputs)?, keep)
    }

    fn differentiate<T>(&self, outputs: Vec<Var>, keep: impl FnOnce(&[Var]) -> Result<T>) -> Result<T> {
        let kept = keep(&outputs)?;
        let roots: Vec<_> =
            outputs.iter().zip(&self.upstream).filter(|(output, _)| output.requires_grad()).collect();
        Var::backward_from(&roots, BackwardOptions::default()).map(|()| kept)
    }

    /// Drops the gradients, but lets main gradients go on accumulating.
    pub fn drop_grads(&self) -> Result<()> {
        self.trainable()
            .filter(|(_, operand)| operand.main_grad.is_none())
            .try_for_each(|(input, _)| input.zero_grad())
    }

    /// Checks the first and last parts of a large case and one between. Zeroes most of the upstream gradients.
    pub fn compare_windows(&self) -> Result<Vec<Comparison>> {
        let mut comparisons = Vec::new();
        for at in [0.0, 0.61, 1.0] {
            let Some(window) = self.case.window(at) else { return self.compare_with_unfused() };
            for (upstream, part) in self.upstream.iter().zip(&window.outputs) {
                let (ctx, part) = (
                    Context::current(upstream.device())?,
                    cut(upstream, part.as_deref().unwrap_or_default())?,
                );
                elementwise::fill(&ctx, upstream, 0.0)?;
                let fresh = Operand::normal(part.shape(), part.dtype()).filled(if part.numel() == 1 {
                    Fill::Constant(1.0)
                } else {
                    Fill::Normal(1.0)
                });
                elementwise::copy(&ctx, &part, &fresh.make(part.device(), Arrangement::Dense, 1)?)?;
            }
            self.reset_grads()?;
            comparisons.extend(self.compare_part(&*window.case, &window.inputs, &window.outputs)?);
        }
        Ok(comparisons)
    }

    /// Compares the first and last rows of everything. Both sides round, and a row's terms cancel, so an
    /// element may be off by a few roundings of its row's typical size.
    fn compare_with_unfused(&self) -> Result<Vec<Comparison>> {
        let ends = |tensor: &Tensor| {
            let rows = if tensor.rank() == 2 { tensor.shape()[0] } else { return Ok(vec![values(tensor)?]) };
            (0..rows.min(4))
                .chain(rows.saturating_sub(4)..rows)
                .map(|row| values(&tensor.narrow(0, row, 1)?))
                .collect()
        };
        let sample = |outputs: Result<Vec<Var>>| {
            self.reset_grads()?;
            let outputs = self.differentiate(outputs?, |outputs| {
                Ok(Vec::from_iter(outputs.iter().map(|output| output.value().clone())))
            })?;
            outputs
                .into_iter()
                .chain(self.inputs.iter().filter_map(Var::grad))
                .map(|tensor| ends(&tensor))
                .collect::<Result<Vec<_>>>()
        };
        let unfused = self.case.run_unfused(&self.inputs);
        let expected = sample(
            unfused.ok_or_else(|| Error::argument("parity", "case", "without a window", "one with"))?,
        )?;
        let relative = if self.inputs[0].dtype() == DType::F32 { 1e-4 } else { 1.0 / 64.0 };
        let compare = |(index, (got, expected)): (usize, (Vec<f64>, Vec<f64>))| {
            let typical =
                (expected.iter().map(|value| value * value).sum::<f64>() / expected.len() as f64).sqrt();
            let bounded = |value: f64| {
                Real { value, error: relative * (value.abs() + typical) }.rounded(self.inputs[0].dtype())
            };
            Comparison::new(format!("sampled row {index}"), got, expected.into_iter().map(bounded).collect())
        };
        Ok(sample(self.case.run(&self.inputs))?
            .concat()
            .into_iter()
            .zip(expected.concat())
            .enumerate()
            .map(compare)
            .collect())
    }

    /// The inputs and the upstream gradients, for the reference.
    pub fn reals(&self) -> Result<[Vec<Vec<Real>>; 2]> {
        let read = |tensor| values(tensor).map(exact);
        Ok([
            self.inputs.iter().map(Var::value).map(read).collect::<Result<_>>()?,
            self.upstream.iter().map(read).collect::<Result<_>>()?,
        ])
    }

    fn trainable(&self) -> impl Iterator<Item = (&Var, &Operand)> {
        self.inputs.iter().zip(&self.operands).filter(|(input, _)| input.requires_grad())
    }

    fn reset_grads(&self) -> Result<()> {
        self.trainable().try_for_each(|(input, operand)| match (operand.main_grad, input.grad()) {
            (Some(start), Some(main)) => elementwise::fill(&Context::current(input.device())?, &main, start),
            (Some(start), None) => input
                .set_main_grad(Var::full(input.shape(), start, DType::F32, input.device())?.value().clone()),
            (None, _) => input.zero_grad(),
        })
    }

    fn compare_part(
        &self,
        case: &dyn Case,
        inputs: &[Vec<Range<usize>>],
        outputs: &[Option<Vec<Range<usize>>>],
    ) -> Result<Vec<Comparison>> {
        let read = |tensor: &Tensor, part: &[Range<usize>]| values(&cut(tensor, part)?);
        let given = self.inputs.iter().zip(inputs).map(|(input, part)| read(input.value(), part));
        let upstream = self
            .upstream
            .iter()
            .zip(outputs)
            .map(|(upstream, part)| read(upstream, part.as_deref().unwrap_or_default()));
        let (given, upstream) = (given.collect::<Result<Vec<_>>>()?, upstream.collect::<Result<Vec<_>>>()?);
        let (results, usage) = usage::watch(|| {
            self.run(|results| {
                let parts = results.iter().zip(outputs);
                parts
                    .map(|(result, part)| part.as_ref().map(|part| read(result.value(), part)).transpose())
                    .collect()
            })
        });

        let results: Vec<_> = results?;
        // A vendor's 16-bit intermediates are allowed for as one more rounding of each operand.
        let reference = |with_allowance: bool| {
            let reals =
                |values: &Vec<f64>, tensor: &Tensor, may_round: bool| match may_round && with_allowance {
                    true => rounded(exact(values.clone()), tensor.dtype()),
                    false => exact(values.clone()),
                };
            let given = given.iter().zip(&self.inputs).enumerate();
            let given = given
                .map(|(index, (values, input))| reals(values, input.value(), case.vendor_may_round(index)));
            let upstream =
                upstream.iter().zip(&self.upstream).map(|(values, tensor)| reals(values, tensor, true));
            case.reference(&Vec::from_iter(given), &Vec::from_iter(upstream))
        };
        let (expected, allowed) = (reference(false), usage.rounds_inside.then(|| reference(true)));
        assert_eq!(results.len(), expected.outputs.len(), "a reference for each output");
        let compare = |name, got, pick: &dyn Fn(&Expected) -> Vec<Real>| Comparison {
            allowed: allowed.as_ref().map(pick),
            ..Comparison::new(name, got, pick(&expected))
        };
        let outputs = results.into_iter().enumerate().filter_map(|(index, got)| {
            Some(Ok(compare(format!("output {index}"), got?, &|all| all.outputs[index].clone())))
        });
        let grads = self.inputs.iter().enumerate().filter(|(_, input)| input.requires_grad()).map(
            |(index, input)| {
                let got = input.grad().map_or(Ok(Vec::new()), |grad| read(&grad, &inputs[index]))?;
                Ok(compare(format!("grad {index}"), got, &|all| all.grads[index].clone()))
            },
        );
        outputs.chain(grads).collect()
    }
}

fn cut(tensor: &Tensor, part: &[Range<usize>]) -> Result<Tensor> {
    part.iter()
        .enumerate()
        .try_fold(tensor.clone(), |tensor, (axis, range)| tensor.narrow(axis, range.start, range.len()))
}

fn values(tensor: &Tensor) -> Result<Vec<f64>> {
    // Only the windows of large cases are gathered on the device; all else is read without any op's help.
    let is_window = tensor.layout().span() > (1 << 22) + 4 * tensor.numel();
    let tensor = if is_window {
        &elementwise::contiguous(&Context::current(tensor.device())?, tensor)?
    } else {
        tensor
    };
    Ok(match tensor.dtype() {
        DType::Bool => tensor.to_vec::<u8>()?.into_iter().map(f64::from).collect(),
        DType::I16 => tensor.to_vec::<i16>()?.into_iter().map(f64::from).collect(),
        DType::I32 => tensor.to_vec::<i32>()?.into_iter().map(f64::from).collect(),
        DType::I64 => tensor.to_vec::<i64>()?.into_iter().map(|index| index as f64).collect(),
        _ => tensor.to_f32_vec()?.into_iter().map(f64::from).collect(),
    })
}

fn exact(values: Vec<f64>) -> Vec<Real> {
    values.into_iter().map(Real::exact).collect()
}
