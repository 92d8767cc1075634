use backfuse_elementwise::{accumulate, full};
use backfuse_optim::{Options, State};
use backfuse_tensor::{DType, Scalar, Tensor};
use pyo3::prelude::*;

use crate::call::{Call, Done, Outcome};

/// `step` is the number of this step, which is then raised on the device, unless a bad index stopped the update.
pub fn adamw(call: &Call<'_>) -> PyResult<Outcome> {
    let (lr, grad_scale): (f32, f32) = (call.option("lr")?, call.option("grad_scale")?);
    let (betas, eps, weight_decay) =
        (call.option("betas")?, call.option("eps")?, call.option("weight_decay")?);
    let scalar =
        |given: Option<&Tensor>, number: f32| given.map_or(number.into(), |it| Scalar::Device(it.clone()));
    let names = ["parameter", "grad", "exp_avg", "exp_avg_sq", "next_step", "master?", "lr?", "grad_scale?"];
    call.run(&names, |ctx, [parameter, grad, mean, mean_square, step], [master, device_lr, device_scale]| {
        let state = State::from_parts(ctx, [mean.clone(), mean_square.clone()], master.cloned())?;
        let (lr, grad_scale) = (scalar(device_lr, lr), scalar(device_scale, grad_scale));
        let options = Options { lr, betas, eps, weight_decay, grad_scale };
        backfuse_optim::adamw(ctx, parameter, grad, &state, &step.clone().into(), &options)?;
        accumulate(ctx, step, &full(ctx, &[], DType::F32, 1.0)?).map(|()| Done::new([]))
    })
}
