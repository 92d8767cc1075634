use backfuse_cpu::{
    Floats, FloatsMut,
    parallel::{self, TASK_ELEMENTS},
    simd::{self, Kernel, Simd, Stores, Vectors},
};
use backfuse_tensor::{Result, Tensor};

use crate::Pass;

pub(crate) fn adamw(pass: Pass<'_>) -> Result<()> {
    let Pass { weights, grad, state, step, options, zero_grad } = pass;
    let step = step.get()?;
    if !options.grad_scale.get()?.is_finite() {
        return if zero_grad { grad.write().map(|mut grad| grad.bytes().fill(0)) } else { Ok(()) };
    }
    let (lr, corrections) = (options.lr.get()?, options.betas.map(|beta| 1.0 - beta.powf(step.into())));
    let factors = Factors {
        grad: options.grad_scale.get()?,
        kept: options.betas.map(|beta| beta as f32),
        taken: options.betas.map(|beta| (1.0 - beta) as f32),
        decay: 1.0 - lr * options.weight_decay,
        step: lr / corrections[0] as f32,
        root: corrections[1].sqrt().recip() as f32,
        eps: options.eps,
    };
    let workers = parallel::workers(4 * weights.numel());
    let (mut weights, mut mean, mut square) =
        (weights.write()?, state.mean.write()?, state.mean_square.write()?);
    let (kept, mut zeroed) = if zero_grad { (None, Some(grad.write()?)) } else { (Some(grad.read()?), None) };
    let zeroed = parallel::if_wanted(zeroed.as_mut().map(|grad| grad.floats().chunks(TASK_ELEMENTS)));
    let mut master = state.master.as_ref().map(Tensor::write).transpose()?;
    let moments = mean.elements().chunks_mut(TASK_ELEMENTS).zip(square.elements().chunks_mut(TASK_ELEMENTS));
    let masters =
        parallel::if_wanted(master.as_mut().map(|master| master.elements().chunks_mut(TASK_ELEMENTS)));
    let tasks = weights.floats().chunks(TASK_ELEMENTS).enumerate().zip(moments).zip(masters.zip(zeroed));
    parallel::for_each(workers, tasks, |(((task, weights), (mean, square)), (master, zeroed))| {
        let update = |grad: Floats<'_>| {
            simd::run(Stores::Cached, Task { factors, weights, grad, mean, square, master });
        };
        if let Some(mut grad) = zeroed {
            update(grad.read());
            // While the task's part is in the cache.
            grad.bytes_mut().fill(0);
        } else if let Some(grad) = &kept {
            update(grad.floats().skip(task * TASK_ELEMENTS));
        }
    });
    Ok(())
}

#[derive(Clone, Copy)]
struct Factors {
    grad: f32,
    kept: [f32; 2],
    taken: [f32; 2],
    decay: f32,
    step: f32,
    root: f32,
    eps: f32,
}

struct Task<'a, 'g> {
    factors: Factors,
    weights: FloatsMut<'a>,
    grad: Floats<'g>,
    mean: &'a mut [f32],
    square: &'a mut [f32],
    master: Option<&'a mut [f32]>,
}

impl Kernel for Task<'_, '_> {
    #[inline(always)]
    fn run<S: Simd>(mut self, vectors: Vectors<S>) {
        let (factors, dtype) = (self.factors, self.weights.read().dtype());
        vectors.blocks(
            self.mean.len(),
            #[inline(always)]
            |block| {
                let grad = block.load(self.grad) * factors.grad;
                let mean = block.load(&*self.mean) * factors.kept[0] + grad * factors.taken[0];
                let square = block.load(&*self.square) * factors.kept[1] + grad * factors.taken[1] * grad;
                let mut weight = block.load(self.weights.read());
                if let Some(master) = &self.master {
                    let master = block.load(&**master);
                    weight = vectors.round(master, dtype).if_equal(weight, master, weight);
                }
                weight = weight * factors.decay
                    - mean * factors.step / (square.sqrt() * factors.root + factors.eps);
                block.keep(self.mean, mean);
                block.keep(self.square, square);
                block.store(&mut self.weights, weight);
                if let Some(master) = &mut self.master {
                    block.keep(master, weight);
                }
            },
        );
    }
}
