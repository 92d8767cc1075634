//! The chain of tiny ops that `cargo xtask bench --op autograd` times, in candle alone. Takes the ops and the
//! elements, and prints milliseconds.

use std::{error::Error, time::Instant};

use candle_core::{Device, Tensor, Var};

const REPEATS: u32 = 20;

fn main() -> Result<(), Box<dyn Error>> {
    let sizes = std::env::args().skip(1).map(|size| size.parse()).collect::<Result<Vec<usize>, _>>()?;
    let [ops, elements] = sizes[..] else { return Err("usage: overhead OPS ELEMENTS".into()) };
    let leaf = |value: f32| Var::from_vec(vec![value; elements], elements, &Device::Cpu);
    let (a, b) = (leaf(0.999)?, leaf(0.001)?);
    let step = || {
        (0..ops / 2).try_fold(Tensor::clone(&a), |y, _| y.mul(&a)?.add(&b))?.sum_all()?.backward().map(drop)
    };
    let run = || (0..REPEATS).try_for_each(|_| step());
    run()?;
    let start = Instant::now();
    run()?;
    println!("{}", start.elapsed().as_secs_f64() * 1e3 / f64::from(REPEATS));
    Ok(())
}
