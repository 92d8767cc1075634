//! Times each op, forward plus backward, against the form of it that candle can train.
//!
//! Arguments: the dtype (`f32` by default), and then a word that the names of the cases to run contain. It uses the
//! first NVIDIA card if built with `--features cuda`.

#[path = "../tests/suite/composed.rs"]
mod composed;

use std::time::{Duration, Instant};

use backfuse_candle as fused;
use candle_core::{DType, Device, Error, Result, Tensor, Var};
use candle_nn::{loss, ops, rotary_emb};

/// Each case takes turns for this long, and for at least `FEWEST_TURNS`.
const PATIENCE: Duration = Duration::from_secs(1);
const FEWEST_TURNS: usize = 5;

type Form<'a> = &'a dyn Fn(&[Tensor]) -> Result<Tensor>;

fn main() -> Result<()> {
    let mut args = std::env::args().skip(1);
    let dtype = args.next().map_or(Ok(DType::F32), |name| name.parse()).map_err(Error::wrap)?;
    let bench =
        Bench { device: Device::cuda_if_available(0)?, dtype, filter: args.next().unwrap_or_default() };
    println!("{} on {:?}, medians in ms\n", dtype.as_str(), bench.device.location());
    println!("| Case | candle | Ours | candle's engine alone | Speed-up |\n|---|---|---|---|---|");

    for [tokens, classes] in [[1024, 32000], [512, 151936], [37, 5003]] {
        let target = bench.ids(tokens, classes)?;
        bench.run(
            "cross_entropy",
            &[&[tokens, classes]],
            &|x| fused::cross_entropy(&x[0], &target),
            &|x| loss::cross_entropy(&x[0], &target),
        )?;
    }
    for [tokens, width, classes] in [[1024, 576, 49152], [37, 100, 5003]] {
        let target = bench.ids(tokens, classes)?;
        bench.run(
            "linear_cross_entropy",
            &[&[tokens, width], &[classes, width]],
            &|x| fused::linear_cross_entropy(&x[0], &x[1], &target),
            &|x| loss::cross_entropy(&x[0].matmul(&x[1].t()?)?, &target),
        )?;
    }
    for [tokens, width] in [[4096, 4096], [64, 1024], [7, 333]] {
        bench.run(
            "rms_norm",
            &[&[tokens, width], &[width]],
            &|x| fused::rms_norm(&x[0], &x[1], 1e-6),
            &|x| ops::rms_norm_slow(&x[0], &x[1], 1e-6),
        )?;
    }
    for shape @ [.., tokens, size] in [[2, 40, 2048, 128], [1, 9, 77, 64]] {
        let angles = bench.random(&[tokens, size / 2])?;
        let (cos, sin) = (angles.cos()?, angles.sin()?);
        bench.run("rope", &[&shape], &|x| fused::rope(&x[0], &cos, &sin), &|x| {
            rotary_emb::rope_slow(&x[0], &cos, &sin)
        })?;
    }
    for [tokens, width] in [[2048, 11008], [37, 1001]] {
        let shape = [tokens, width];
        bench.run("silu_mul", &[&shape, &shape], &|x| fused::silu_mul(&x[0], &x[1]), &|x| {
            x[0].silu()? * &x[1]
        })?;
        bench.run("swiglu", &[&[tokens, 2 * width]], &|x| fused::swiglu(&x[0]), &|x| ops::swiglu(&x[0]))?;
    }
    for shape @ [.., tokens, size] in [[1, 8, 1024, 64], [1, 8, 2048, 128], [2, 3, 77, 40]] {
        let mask = composed::causal_mask(tokens, tokens, &bench.device)?.to_dtype(dtype)?;
        let scale = (size as f32).powf(-0.5);
        bench.run(
            "sdpa",
            &[&shape, &shape, &shape],
            &|x| fused::sdpa(&x[0], &x[1], &x[2], None, true, scale, 1.0),
            &|x| composed::sdpa(x, Some(&mask), scale, None),
        )?;
    }
    for [tokens, vocabulary, width] in [[4096, 49152, 576], [37, 5003, 100]] {
        let (ids, shape) = (bench.ids(tokens, vocabulary)?, [vocabulary, width]);
        let main_grad = Tensor::zeros(&shape, DType::F32, &bench.device)?;
        let theirs: Form = &|x| x[0].embedding(&ids);
        bench.run("embedding", &[&shape], &|x| fused::embedding(&x[0], &ids), theirs)?;
        let ours: Form = &|x| fused::embedding_into(&x[0], &ids, &main_grad, Default::default());
        bench.run("embedding_into", &[&shape], ours, theirs)?;
    }
    Ok(())
}

struct Bench {
    device: Device,
    dtype: DType,
    filter: String,
}

impl Bench {
    fn random(&self, shape: &[usize]) -> Result<Tensor> {
        Tensor::rand(-1f32, 1.0, shape, &self.device)?.to_dtype(self.dtype)
    }

    fn ids(&self, len: usize, limit: usize) -> Result<Tensor> {
        Tensor::rand(0.0, (limit - 1) as f32, len, &self.device)?.to_dtype(DType::U32)
    }

    fn run(&self, op: &str, shapes: &[&[usize]], ours: Form, theirs: Form) -> Result<()> {
        let name = format!("{op} {}", Vec::from_iter(shapes[0].iter().map(usize::to_string)).join("×"));
        if !name.contains(&self.filter) {
            return Ok(());
        }
        let leaf = |shape: &&[usize]| Ok(Var::from_tensor(&self.random(shape)?)?.into_inner());
        let inputs = shapes.iter().map(leaf).collect::<Result<Vec<_>>>()?;
        let (out, grads) = step(ours, &inputs)?;
        match step(theirs, &inputs) {
            // In 16 bits, candle's own sums are too coarse to judge by.
            Ok((expected, expected_grads)) if self.dtype == DType::F32 => {
                let pairs = grads.iter().zip(&expected_grads).filter_map(|(a, b)| a.as_ref().zip(b.as_ref()));
                for (got, expected) in pairs.chain([(&out, &expected)]) {
                    let error = composed::relative_error(got, expected)?;
                    assert!(error < 1e-3, "{name} is off by {error}");
                }
            }
            Ok(_) => {}
            Err(error) => {
                let error = error.to_string();
                println!("| {name} | {} | | | |", error.lines().next().unwrap_or_default());
                return Ok(());
            }
        }
        // What `backward` does around any op: it makes the first upstream gradient, and adds each result to zeros.
        let engine = || {
            out.ones_like()?;
            grads.iter().flatten().try_for_each(|grad| grad.zeros_like()?.add(grad).map(drop))
        };
        let [theirs, ours, engine] =
            self.medians([&|| step(theirs, &inputs).map(drop), &|| step(ours, &inputs).map(drop), &engine])?;
        println!("| {name} | {theirs:.3} | {ours:.3} | {engine:.3} | {:.1} |", theirs / ours);
        Ok(())
    }

    fn medians<const N: usize>(&self, runs: [&dyn Fn() -> Result<()>; N]) -> Result<[f64; N]> {
        let (mut times, first) = ([const { Vec::new() }; N], Instant::now());
        while times[0].len() < FEWEST_TURNS || first.elapsed() < PATIENCE {
            for (run, times) in runs.iter().zip(&mut times) {
                self.device.synchronize()?;
                let start = Instant::now();
                run().and_then(|()| self.device.synchronize())?;
                times.push(start.elapsed().as_secs_f64() * 1e3);
            }
        }
        Ok(times.map(|mut times| {
            times.sort_by(f64::total_cmp);
            times[times.len() / 2]
        }))
    }
}

/// The result, and each input's gradient.
fn step(form: Form, inputs: &[Tensor]) -> Result<(Tensor, Vec<Option<Tensor>>)> {
    let out = form(inputs)?;
    let grads = out.backward()?;
    Ok((out.detach(), inputs.iter().map(|input| grads.get(input).map(Tensor::detach)).collect()))
}
