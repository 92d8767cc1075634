//! Whatever backward computes again, the gradients are those of keeping everything.

use backfuse::*;

use crate::common::*;

/// The weights of a decoder's layer with 4 + 2 heads of 16, and an adapter.
#[derive(Clone)]
struct Block {
    norms: [Var; 3],
    qkv: Linear,
    down: Linear,
    tables: RopeTables,
}

impl Block {
    fn new(on: On, dtype: DType) -> Result<Block> {
        let leaf = |shape: &[usize], seed| on.randn(shape, seed, dtype).scale(0.2)?.trainable();
        let linear = |inputs, parts: &[usize], seed: u64| {
            let outputs = parts.iter().sum();
            let (a, b) = (leaf(&[8 * parts.len(), inputs], seed + 1)?, leaf(&[outputs, 8], seed + 2)?);
            let adapter = Some(LowRank { a, b, scale: 2.0, parts: parts.into() });
            Ok(Linear { weight: leaf(&[outputs, inputs], seed)?, bias: None, adapter })
        };
        Ok(Block {
            norms: [leaf(&[48], 1)?, leaf(&[16], 2)?, leaf(&[16], 3)?],
            qkv: linear(48, &[64, 32, 32], 10)?,
            down: linear(32, &[48], 20)?,
            tables: RopeTables::new(0..9, 16, 1e4, on.0)?,
        })
    }

    fn forward(&self, [x, residual]: [&Var; 2]) -> Result<[Var; 2]> {
        let ([norm, q_norm, k_norm], options) = (&self.norms, NormOptions::default());
        let (normed, residual) = add_rms_norm(x, residual, norm, options)?;
        let packed = normed.linear_with(&self.qkv, None)?.reshape(&[2, 9, 8, 16])?;
        let [q, k, v] =
            split_rope(&packed, 2, Some(([q_norm, k_norm], options)), &self.tables, Default::default())?;
        let mixed = sdpa(&q, &k, &v, SdpaOptions::default())?.transpose(1, 2)?.reshape(&[2, 9, 64])?;
        Ok([glu_linear_with(GluInput::Packed(&mixed), &self.down, None, GluOptions::SWIGLU)?, residual])
    }

    fn leaves(&self) -> impl Iterator<Item = &Var> {
        self.norms.iter().chain([&self.qkv, &self.down].into_iter().flat_map(Linear::parameters).flatten())
    }
}

#[test]
fn recomputing_changes_no_bit_of_any_gradient() {
    type Way = fn(&Block, [&Var; 2]) -> Result<[Var; 2]>;
    let ways: [Way; 3] = [
        Block::forward,
        |block, inputs| recompute_cheap(|| block.forward(inputs)),
        |block, inputs| {
            let block = block.clone();
            checkpoint(inputs, move |inputs| block.forward(inputs))
        },
    ];
    on_every_device(|on| {
        for (dtype, trains_input) in [(DType::F32, true), (DType::Bf16, true), (DType::Bf16, false)] {
            let gradients = |way: Way| {
                let (block, x) = (Block::new(on, dtype)?, on.randn(&[2, 9, 48], 0, dtype));
                let x = if trains_input { x.trainable()? } else { x };
                let [y, residual] = way(&block, way(&block, [&x, &x.scale(0.5)?])?.each_ref())?;
                y.mul(&residual)?.sum()?.backward()?;
                Ok(Vec::from_iter(block.leaves().map(grad).chain(x.grad())))
            };
            let kept = gradients(ways[0])?;
            assert_eq!(kept.len(), 9 + usize::from(trains_input));
            for way in &ways[1..] {
                gradients(*way)?
                    .iter()
                    .zip(&kept)
                    .for_each(|(got, expected)| assert_same_bits(got, expected));
            }
        }
        Ok(())
    });
}

#[test]
fn a_checkpoint_refuses_backward_once_anything_that_it_read_has_changed() {
    on_every_device(|on| {
        let (x, frozen) = (on.leaf(&[1.0, 2.0], &[2]), on.full(&[2], 3.0, DType::F32));
        let held = frozen.clone();
        let [y] = checkpoint([&x], move |[x]| Ok([x.add(&held)?.exp()?]))?;
        ops::elementwise::fill(&Context::current(on.0)?, frozen.value(), 4.0)?;
        assert!(matches!(y.sum()?.backward(), Err(Error::Modified { op: "checkpoint", .. })));
        assert!(x.grad().is_none());

        let counting = move |[x]: [&Var; 1]| {
            ops::elementwise::accumulate(&Context::current(on.0)?, frozen.value(), x.value())?;
            Ok([x.mul(&frozen)?])
        };
        assert!(checkpoint([&x], counting).unwrap_err().to_string().contains("writing to"));
        Ok(())
    });
}

#[test]
fn splitting_and_rotating_at_once_is_doing_so_in_turn() {
    on_every_device(|on| {
        for (dtype, size, has_norm, tokens_first) in
            [(DType::Bf16, 128, true, false), (DType::F16, 64, false, true), (DType::F32, 6, true, false)]
        {
            let (tables, options) =
                (RopeTables::new(0..5, size, 1e4, on.0)?, RopeOptions { tokens_first, ..Default::default() });
            let results = |at_once: bool, used: [bool; 3]| {
                let (packed, weight) = (
                    on.randn(&[2, 5, 7, size], 0, dtype).trainable()?,
                    on.randn(&[size], 1, dtype).trainable()?,
                );
                let norm = has_norm.then_some(([&weight; 2], NormOptions::default()));
                let part = |first, count| {
                    packed.narrow(2, first, count)?.transpose(1, if tokens_first { 1 } else { 2 })
                };
                let (q, k) = match norm {
                    Some((weights, norm)) => {
                        rms_norm_rope([&part(0, 3)?, &part(3, 2)?], weights, norm, &tables, options)?
                    }
                    None => rope_with(&part(0, 3)?, &part(3, 2)?, &tables, options)?,
                };
                let parts = if at_once {
                    split_rope(&packed, 2, norm, &tables, options)?
                } else {
                    [q, k, part(5, 2)?]
                };
                let upstream = parts.each_ref().map(|part| on.randn(part.shape(), 2, dtype));
                let roots =
                    (0..3).filter(|&index| used[index]).map(|index| (&parts[index], upstream[index].value()));
                Var::backward_from(&Vec::from_iter(roots), BackwardOptions::default())?;
                Ok(Vec::from_iter(
                    parts.iter().map(|part| part.value().clone()).chain(packed.grad()).chain(weight.grad()),
                ))
            };
            for used in [[true; 3], [false, true, false]] {
                let (got, expected) = (results(true, used)?, results(false, used)?);
                assert_eq!(got.len(), 4 + usize::from(has_norm));
                got.iter()
                    .zip(&expected)
                    .for_each(|(got, expected)| assert_within(got, &expected.to_f32_vec().unwrap(), |_| 0.0));
            }
        }
        Ok(())
    });
}

/// Only an accelerator gets sizes at which its product applies the activation.
#[test]
fn a_whole_swiglu_layer_is_its_two_halves() {
    on_every_device(|on| {
        let rows = if on.is_slow() { 37 } else { 8101 };
        let sizes = on.ids(&[rows / 2, 0, 3, rows / 3].map(|size| size as i64));
        for (dtype, rank, is_grouped) in
            [(DType::Bf16, 8, false), (DType::F16, 0, false), (DType::Bf16, 8, true), (DType::F32, 0, true)]
        {
            let inner = if on.is_slow() {
                20
            } else if is_grouped {
                384
            } else {
                512
            };
            let groups = is_grouped.then_some(Groups::Counts(&sizes));
            // Small integers, whose sums are exact in any order.
            let leaf = |shape: &[usize], seed| {
                let whole =
                    on.randn(shape, seed, DType::F32).round_to_integers(DType::I32)?.to_vec::<i32>()?;
                Ok(on.leaf_as(
                    dtype,
                    &Vec::from_iter(whole.into_iter().map(|whole| whole as f32 / 8.0)),
                    shape,
                ))
            };
            let linear = |inputs, outputs, seed: u64| {
                let matrix = |shape: [usize; 2], seed| {
                    leaf(&[4, shape[0], shape[1]][usize::from(!is_grouped)..], seed)
                };
                let (a, b) = (matrix([rank, inputs], seed + 1)?, matrix([outputs, rank], seed + 2)?);
                let adapter = (rank > 0).then(|| LowRank { a, b, scale: 2.0, parts: vec![outputs] });
                Ok(Linear { weight: matrix([outputs, inputs], seed)?, bias: None, adapter })
            };
            let results = |at_once: bool| {
                let (x, gate_up, down) =
                    (leaf(&[rows, 72], 0)?, linear(72, 2 * inner, 10)?, linear(inner, 40, 20)?);
                let y = match at_once {
                    true => swiglu_mlp(&x, [&gate_up, &down], groups)?,
                    false => glu_linear_with(
                        GluInput::Packed(&x.linear_with(&gate_up, groups)?),
                        &down,
                        groups,
                        GluOptions::SWIGLU,
                    )?,
                };
                y.backward_with(on.randn(y.shape(), 1, dtype).value(), BackwardOptions::default())?;
                let leaves = gate_up.parameters().into_iter().chain(down.parameters()).flatten().chain([&x]);
                Ok(Vec::from_iter(leaves.map(grad).chain([y.value().clone()])))
            };
            results(true)?
                .iter()
                .zip(&results(false)?)
                .for_each(|(got, expected)| assert_same_bits(got, expected));
        }
        Ok(())
    });
}
