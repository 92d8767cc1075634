//! One tiny call for each op and option, as a user would write it. The support table is made from them, and so
//! are the tests that fail each vendor call in turn.

use backfuse::{DType::*, ops::xent::backward_from_softmax, shard::Sharding, *};

use crate::Threads;

/// An op with one option.
pub struct Feature {
    /// The function.
    pub op: &'static str,
    /// What is particular to this call.
    pub option: &'static str,
    call: fn(On) -> Result<Var>,
}

impl Feature {
    /// Queues forward and backward.
    pub fn run(&self, device: Device) -> Result<()> {
        let out = (self.call)(On(device))?;
        if out.requires_grad() { out.sum()?.backward() } else { Ok(()) }
    }
}

macro_rules! features {
    ($on:ident; $($op:literal { $($option:literal => $call:expr,)* })*) => {
        /// Every op and option.
        pub static FEATURES: &[Feature] = &[$($(Feature { op: $op, option: $option, call: |$on| $call },)*)*];
    };
}

features! {
    on;
    "cross_entropy" {
        "Default" => on.loss(xent()),
        "`reduction: None`" => on.loss(XentOptions { reduction: Reduction::None, ..xent() }),
        "`weight`" => on.loss(XentOptions { weight: Some(on.x(&[8])?.exp()?.value().clone()), ..xent() }),
        "`label_smoothing`" => on.loss(XentOptions { label_smoothing: 0.1, ..xent() }),
        "`lse_square_scale`" => on.loss(XentOptions { lse_square_scale: 0.1, ..xent() }),
        "`softcap`" => on.loss(XentOptions { softcap: Some(3.0), ..xent() }),
        "`divisor`" => on.loss(XentOptions { divisor: Some(9.0.into()), ..xent() }),
        "`axis`" => cross_entropy(&on.x(&[8, 4])?, &on.targets()?, XentOptions { axis: 0, ..xent() }),
        "`use_softmax` off" => cross_entropy(&on.x(&[4, 8])?.sigmoid()?, &on.targets()?, XentOptions { use_softmax: false, ..xent() }),
        "`loss_dtype`" => on.loss(XentOptions { loss_dtype: Some(F32), ..xent() }),
        "`in_place`, `overwrite_logits`" => on.loss(XentOptions { in_place: true, overwrite_logits: true, ..xent() }),
        "`sharding`" => on.loss(sharded()),
        "Soft labels" => cross_entropy(&on.x(&[4, 8])?, on.x(&[4, 8])?.sigmoid()?.value(), xent()),
        "`z_loss`, `softmax`" => on.loss_with(Returns { z_loss: true, softmax: true, ..Returns::default() }),
        "`token_accuracy`, `predicted_tokens`" => {
            on.loss_with(Returns { token_accuracy: true, predicted_tokens: true, ..Returns::default() })
        },
    }
    "backward_from_softmax" {
        "Default" => {
            let (ctx, softmax, upstream) = (Context::current(on.0)?, on.x(&[4, 8])?, on.x(&[4])?);
            backward_from_softmax(&ctx, softmax.value(), &on.targets()?, upstream.value(), -100, Bf16).map(Var::from)
        },
    }
    "linear_cross_entropy" {
        "Default" => on.linear_loss(Chunking::default(), xent()),
        "A bias" => {
            let (weight, bias) = (on.x(&[8, 4])?, on.x(&[8])?);
            linear_cross_entropy(&on.x(&[4, 4])?, Head { bias: Some(&bias), ..Head::from(&weight) }, &on.targets()?, xent())
        },
        "Several chunks" => on.linear_loss(Chunking { most_tokens: Some(2), ..Chunking::default() }, xent()),
        "`most_kept`" => on.linear_loss(Chunking { most_kept: Some(3), ..Chunking::default() }, xent()),
        "`recompute`" => on.linear_loss(Chunking { recompute: true, ..Chunking::default() }, xent()),
        "`sharding`" => on.linear_loss(Chunking::default(), sharded()),
    }
    "linear_log_probs" {
        "`temperature`" => {
            let options = LogProbOptions { temperature: 0.7, ..LogProbOptions::default() };
            both(linear_log_probs(&on.x(&[4, 4])?, &on.x(&[8, 4])?, &on.targets()?, options))
        },
    }
    "rms_norm" {
        "Default" => rms_norm(&on.x(&[4, 8])?, &on.x(&[8])?, NormOptions::default()),
        "No weight" => rms_norm(&on.x(&[4, 8])?, None, NormOptions::default()),
        "`GEMMA`" => rms_norm(&on.x(&[4, 8])?, &on.x(&[8])?, NormOptions::GEMMA),
        "`Casting::None`" => rms_norm(&on.x(&[4, 8])?, &on.x(&[8])?, NormOptions { casting: Casting::None, ..NormOptions::default() }),
    }
    "add_rms_norm" {
        "Default" => both(add_rms_norm(&on.x(&[4, 8])?, &on.x(&[4, 8])?, &on.x(&[8])?, NormOptions::default())),
    }
    "gated_rms_norm" {
        "Default" => gated_rms_norm(&on.x(&[4, 8])?, &on.x(&[4, 8])?, &on.x(&[8])?, NormOptions::default()),
    }
    "layer_norm" {
        "Default" => layer_norm(&on.x(&[4, 8])?, &on.x(&[8])?, &on.x(&[8])?, 1e-6),
    }
    "rope" {
        "Default" => on.rope(8, RopeOptions::default()),
        "`Interleaved`" => on.rope(8, RopeOptions { pairing: Pairing::Interleaved, ..RopeOptions::default() }),
        "`rotary`" => on.rope(8, RopeOptions { rotary: Some(4), ..RopeOptions::default() }),
        "`tokens_first`" => on.rope(8, RopeOptions { tokens_first: true, ..RopeOptions::default() }),
        "`in_place`" => on.rope(8, RopeOptions { in_place: true, ..RopeOptions::default() }),
        "A head of 896 or more" => on.rope(896, RopeOptions::default()),
    }
    "rms_norm_rope" {
        "Default" => {
            let (heads, weight, tables) = (on.x(&[1, 2, 2, 8])?, on.x(&[8])?, RopeTables::new(0..2, 8, 1e4, on.0)?);
            both(rms_norm_rope([&heads; 2], [&weight; 2], NormOptions::default(), &tables, RopeOptions::default()))
        },
    }
    "glu" {
        "`SWIGLU`" => swiglu(&on.x(&[4, 8])?, &on.x(&[4, 8])?),
        "`SWIGLU`, packed" => swiglu_packed(&on.x(&[4, 8])?),
        "`GEGLU`" => geglu(&on.x(&[4, 8])?, &on.x(&[4, 8])?),
        "`GPT_OSS`, interleaved" => glu(GluInput::Interleaved(&on.x(&[4, 8])?), GluOptions::GPT_OSS),
        "`DEEPSEEK_V4`" => glu(GluInput::Packed(&on.x(&[4, 8])?), GluOptions::DEEPSEEK_V4),
        "Multipliers" => {
            let options = GluOptions { gate_multiplier: 0.5, down_multiplier: 3.0, ..GluOptions::SWIGLU };
            glu(GluInput::Separate(&on.x(&[4, 8])?, &on.x(&[4, 8])?), options)
        },
    }
    "linear_with" {
        "A bias and an adapter" => {
            let adapter = Some(LowRank { a: on.x(&[4, 8])?, b: on.x(&[6, 2])?, scale: 2.0, parts: vec![4, 2] });
            on.x(&[4, 8])?.linear_with(&Linear { weight: on.x(&[6, 8])?, bias: Some(on.x(&[6])?), adapter }, None)
        },
        "Groups, with an adapter" => {
            let adapter = Some(LowRank { a: on.x(&[2, 2, 8])?, b: on.x(&[2, 6, 2])?, scale: 2.0, parts: vec![6] });
            let layer = Linear { weight: on.x(&[2, 6, 8])?, bias: None, adapter };
            on.x(&[4, 8])?.linear_with(&layer, Some(Groups::Counts(&on.ids(&[1, 3])?)))
        },
    }
    "glu_linear" {
        "Default" => glu_linear(GluInput::Packed(&on.x(&[4, 8])?), &on.x(&[3, 4])?, GluOptions::SWIGLU),
    }
    "sdpa" {
        "Default, with grouped queries" => on.attend(2, Causal::No, None),
        "`TopLeft`" => on.attend(2, Causal::TopLeft, None),
        "`BottomRight`, `scale`" => on.attend(2, Causal::BottomRight, Some(0.1)),
        "`window`" => on.attend_as(SdpaOptions { window: Some(backfuse::Window { before: 1, after: 1 }), ..Default::default() }),
        "`softcap`" => on.attend_as(SdpaOptions { softcap: Some(5.0), ..Default::default() }),
        "`dropout`" => on.attend_as(SdpaOptions { dropout: Some(Dropout { probability: 0.5, seed: 0 }), ..Default::default() }),
        "A bool mask of every query and key" => on.attend_masked(&Tensor::from_bools(&[true; 16], &[4, 4], on.0)?),
        "A bool mask of the keys" => on.attend_masked(&Tensor::from_bools(&[true; 4], &[4], on.0)?),
        "A float mask" => on.attend_masked(on.x(&[4, 4])?.value()),
        "Packed sequences" => {
            let sequences = Sequences::new(&[0, 1, 3], on.0)?;
            on.attend_with(8, Masking { sequences: Some(&sequences), ..Masking::default() }, SdpaOptions::default())
        },
        "Values narrower than keys" => on.attend_with(4, Masking::default(), SdpaOptions::default()),
        "Values wider than keys" => on.attend_with(16, Masking::default(), SdpaOptions::default()),
        "A `scale` of 0 or less" => on.attend(2, Causal::TopLeft, Some(-0.1)),
        "More than 256 heads" => on.attend(257, Causal::No, None),
    }
    "embedding" {
        "Default" => embedding(&on.x(&[8, 4])?, &on.ids(&[1, 7, 1])?),
        "`padding_index`" => embedding_with(&on.x(&[8, 4])?, &on.ids(&[1, 7, 1])?, EmbeddingOptions { padding_index: Some(7) }),
        "An f32 main gradient" => {
            let table = on.x(&[8, 4])?;
            table.set_main_grad(Var::full(&[8, 4], 0.0, F32, on.0)?.value().clone())?;
            embedding(&table, &on.ids(&[1, 7, 1])?)
        },
    }
    "route" {
        "Default" => Ok(route(&on.x(&[4, 8])?, RouteOptions::top(2))?.0),
        "`renormalise` off" => Ok(route(&on.x(&[4, 8])?, RouteOptions { top_k: 2, renormalise: false })?.0),
    }
    "permute_tokens" {
        "Default" => permute_tokens(&on.x(&[2, 8])?, &on.dispatch()?),
    }
    "unpermute_tokens" {
        "Default" => unpermute_tokens(&on.x(&[4, 8])?, &on.x(&[2, 2])?, &on.dispatch()?),
    }
    "grouped_matmul" {
        "`Offsets`" => grouped_matmul(&on.x(&[4, 8])?, &on.x(&[2, 8, 8])?, Groups::Offsets(&on.ids(&[1, 3])?)),
        "`Counts`, transposed" => {
            grouped_matmul(&on.x(&[4, 8])?, &on.x(&[2, 8, 8])?.transpose(1, 2)?, Groups::Counts(&on.ids(&[0, 4])?))
        },
    }
    "matmul" {
        "Default" => on.x(&[4, 8])?.linear(&on.x(&[3, 8])?),
        "Broadcast batches" => on.x(&[2, 4, 8])?.matmul(&on.x(&[1, 8, 3])?),
    }
    "add" {
        "With `sub`, `mul`, `div`, `minimum`" => {
            let (a, b) = (on.x(&[2, 3])?, on.x(&[3])?);
            a.add(&b)?.sub(&b)?.mul(&b)?.div(&b)?.minimum(&b)
        },
    }
    "exp" {
        "With the other functions, and `cast`" => {
            on.x(&[3])?.scale(0.5)?.exp()?.log()?.tanh()?.sigmoid()?.log_sigmoid()?.clamp(-1.0, 1.0)?.cast(F32)
        },
    }
    "concat" {
        "With `sum_axes`, `mean`, `realize`" => concat(&[&on.x(&[2, 3])?, &on.x(&[1, 3])?], 0)?.realize()?.sum_axes(&[0])?.mean(),
    }
    "l1_loss" {
        "Default" => l1_loss(&on.x(&[3])?, &on.x(&[3])?.exp()?, Reduction::Mean),
    }
    "round_to_integers" {
        "i16" => on.x(&[3])?.round_to_integers(I16).map(Var::from),
    }
    "AdamW" {
        "A learning rate on the device" => {
            let (weight, lr) = (on.x(&[3])?, Tensor::from_slice(&[0.1f32], &[], on.0)?);
            weight.sum()?.backward()?;
            let options = AdamWOptions { lr: lr.into(), ..AdamWOptions::default() };
            AdamW::new(std::slice::from_ref(&weight), options)?.step().map(|()| weight.detach())
        },
    }
}

fn xent() -> XentOptions {
    XentOptions::default()
}

fn sharded() -> XentOptions {
    XentOptions { sharding: Some(Sharding::vocabulary(Threads::group(1).remove(0))), ..xent() }
}

fn both(outputs: Result<(Var, Var)>) -> Result<Var> {
    outputs.and_then(|(first, second)| first.add(&second))
}

/// Makes inputs on one device.
#[derive(Clone, Copy)]
struct On(Device);

impl On {
    fn x(self, shape: &[usize]) -> Result<Var> {
        Var::randn(shape, 1.0, 0, Bf16, self.0)?.trainable()
    }

    fn ids(self, ids: &[i64]) -> Result<Tensor> {
        Tensor::from_slice(ids, &[ids.len()], self.0)
    }

    fn targets(self) -> Result<Tensor> {
        self.ids(&[1, -100, 7, 0])
    }

    fn loss(self, options: XentOptions) -> Result<Var> {
        cross_entropy(&self.x(&[4, 8])?, &self.targets()?, options)
    }

    fn loss_with(self, returns: Returns) -> Result<Var> {
        Ok(cross_entropy_with(&self.x(&[4, 8])?, &self.targets()?, xent(), returns)?.0)
    }

    fn linear_loss(self, chunking: Chunking, options: XentOptions) -> Result<Var> {
        let weight = self.x(&[8, 4])?;
        linear_cross_entropy(
            &self.x(&[4, 4])?,
            Head { chunking, ..Head::from(&weight) },
            &self.targets()?,
            options,
        )
    }

    fn rope(self, size: usize, options: RopeOptions) -> Result<Var> {
        let [q, k] = [self.x(&[1, 2, 2, size])?.scale(1.0)?, self.x(&[1, 2, 2, size])?.scale(1.0)?];
        both(rope_with(&q, &k, &RopeTables::new(0..2, size, 1e4, self.0)?, options))
    }

    fn attend(self, heads: usize, causal: Causal, scale: Option<f32>) -> Result<Var> {
        let (q, keys) = (self.x(&[1, heads, 2, 8])?, self.x(&[1, 1, 3, 8])?);
        sdpa(&q, &keys, &keys, SdpaOptions { causal, scale, ..Default::default() })
    }

    fn attend_with(self, value_size: usize, masking: Masking<'_>, options: SdpaOptions) -> Result<Var> {
        let x = self.x(&[1, 2, 4, 8])?;
        sdpa_with(&x, &x, &self.x(&[1, 2, 4, value_size])?, masking, options)
    }

    fn attend_as(self, options: SdpaOptions) -> Result<Var> {
        self.attend_with(8, Masking::default(), options)
    }

    fn attend_masked(self, mask: &Tensor) -> Result<Var> {
        self.attend_with(8, Masking { mask: Some(mask), ..Masking::default() }, SdpaOptions::default())
    }

    fn dispatch(self) -> Result<Dispatch> {
        Dispatch::new(&self.ids(&[2, 0, 1, 2])?.view(&[2, 2])?, 3)
    }
}
