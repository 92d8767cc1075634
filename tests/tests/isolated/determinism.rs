//! The two switches that fix the order of attention's sums.

use backfuse::{Causal, Context, DType, Device, Result, SdpaOptions, Var, ops::sdpa};

use crate::alone_on_every_device;

#[test]
fn the_option_or_the_device_alone_makes_attention_repeat() {
    alone_on_every_device(|on| {
        let is_gpu = matches!(on.0, Device::Cuda(_));
        let (shape, runs) = if is_gpu { ([2, 8, 2048, 128], 20) } else { ([1, 2, 520, 16], 4) };
        let [q, k, v, upstream] =
            [0, 1, 2, 3].map(|seed| Var::randn(&shape, 1.0, seed, DType::F16, on.0).unwrap().value().clone());
        let ctx = Context::current(on.0)?;
        for by_option in [true, false] {
            on.0.set_deterministic(!by_option)?;
            let options =
                SdpaOptions { causal: Causal::TopLeft, deterministic: by_option, ..Default::default() };
            let bits = || -> Result<Vec<_>> {
                let (out, saved) = sdpa::forward(&ctx, [&q, &k, &v], options, [true; 3])?;
                let grads = sdpa::backward(&ctx, &saved, &upstream)?;
                grads.iter().flatten().chain([&out]).map(|tensor| tensor.to_bytes()).collect()
            };
            let first = bits()?;
            for _ in 1..runs {
                assert!(bits()? == first, "on {} with {options:?}", on.0);
            }
        }
        Ok(())
    });
}
