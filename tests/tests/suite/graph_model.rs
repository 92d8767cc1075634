//! Random programs with shared inputs, writes in place and repeated backward calls, beside a plain model of
//! the rules. The model carries every value's whole Jacobian, so it has no backward pass to get wrong.

use std::collections::BTreeSet;

use backfuse::{
    BackwardOptions, Context, DType, Error, Result, Var, XentOptions, cross_entropy, no_grad,
    ops::elementwise,
};
use proptest::{collection::vec, prelude::*, sample::Index};

use crate::{common::*, runner};

const LEN: usize = 3;
const LEAVES: usize = 2;
const UPSTREAM: [f32; LEN] = [1.0, -0.5, 2.0];

#[derive(Clone, Copy, Debug)]
enum Step {
    Add,
    Mul,
    Exp,
    View,
    Detach,
    UnrecordedMul,
    Loss { in_place: bool },
    Overwrite,
    Backward { retain_graph: bool },
    ZeroGrad,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Refusal {
    Untracked,
    Modified,
    Freed,
    Spent,
}

fn refusal<T>(outcome: &Result<T>) -> Option<Refusal> {
    outcome.as_ref().err().map(|error| match error {
        Error::Argument { op: "backward", .. } => Refusal::Untracked,
        Error::Modified { .. } => Refusal::Modified,
        Error::GraphFreed { .. } => Refusal::Freed,
        Error::Spent { .. } => Refusal::Spent,
        other => panic!("{other}"),
    })
}

/// By every element of every leaf.
type Derivatives = [f64; LEAVES * LEN];

#[derive(Clone)]
struct Value {
    var: Var,
    memory: usize,
    tracked: bool,
    /// The version that it was computed at. Leaves and their views may be updated, so they have none.
    version: Option<usize>,
    jacobian: [Derivatives; LEN],
    /// Every op between it and the leaves, and those leaves.
    ops: BTreeSet<usize>,
    leaves: BTreeSet<usize>,
}

#[derive(Default)]
struct RecordedOp {
    /// Memories with their versions.
    saved: Vec<(usize, usize)>,
    spends: bool,
    spent: bool,
    freed: bool,
}

#[derive(Default)]
struct Model {
    /// Content and version.
    memories: Vec<([f64; LEN], usize)>,
    values: Vec<Value>,
    ops: Vec<RecordedOp>,
    grads: [Option<[f64; LEN]>; LEAVES],
}

/// An input, with the derivative of output element `i` by its element `j`.
type Partial<'a> = (&'a Value, &'a dyn Fn(usize, usize) -> f64);

fn diagonal(factors: [f64; LEN]) -> impl Fn(usize, usize) -> f64 {
    move |i, j| if i == j { factors[i] } else { 0.0 }
}

impl Model {
    fn new(on: On) -> Model {
        let mut model = Model::default();
        for (leaf, content) in [[0.5, -0.25, 1.0], [-1.0, 0.75, 0.125]].into_iter().enumerate() {
            let memory = model.allocate(content.map(f64::from));
            model.values.push(Value {
                tracked: true,
                jacobian: std::array::from_fn(|i| std::array::from_fn(|by| f64::from(by == leaf * LEN + i))),
                leaves: [leaf].into(),
                ..frozen(on.leaf(&content, &[LEN]), memory)
            });
        }
        model
    }

    fn allocate(&mut self, content: [f64; LEN]) -> usize {
        self.memories.push((content, 0));
        self.memories.len() - 1
    }

    fn is_stale(&self, value: &Value) -> bool {
        value.tracked && value.version.is_some_and(|version| version != self.memories[value.memory].1)
    }

    fn record(
        &mut self,
        outcome: Result<Var>,
        memory: usize,
        inputs: &[Partial],
        saves: &[usize],
        spends: bool,
    ) {
        let is_refused = inputs.iter().any(|(input, _)| self.is_stale(input));
        assert_eq!(refusal(&outcome), is_refused.then_some(Refusal::Modified));
        let Ok(var) = outcome else { return };
        let mut value = frozen(var, memory);
        for (input, partial) in inputs.iter().filter(|(input, _)| input.tracked) {
            for (i, row) in value.jacobian.iter_mut().enumerate() {
                for (by, entry) in row.iter_mut().enumerate() {
                    *entry += (0..LEN).map(|j| partial(i, j) * input.jacobian[j][by]).sum::<f64>();
                }
            }
            value.tracked = true;
            value.version = if input.memory == memory { input.version } else { Some(0) };
            value.ops.extend(input.ops.iter().chain([&self.ops.len()]));
            value.leaves.extend(&input.leaves);
        }
        let saved = saves.iter().map(|&memory| (memory, self.memories[memory].1)).collect();
        self.ops.push(RecordedOp { saved, spends, ..Default::default() });
        self.values.push(value);
    }

    fn backward(&mut self, root: &Value, retain_graph: bool) -> Option<Refusal> {
        let objection = |op: &RecordedOp| match op {
            RecordedOp { freed: true, .. } => Some(Refusal::Freed),
            RecordedOp { spent: true, .. } => Some(Refusal::Spent),
            _ => op
                .saved
                .iter()
                .any(|&(memory, then)| self.memories[memory].1 != then)
                .then_some(Refusal::Modified),
        };
        let refused = (!root.tracked)
            .then_some(Refusal::Untracked)
            .or(self.is_stale(root).then_some(Refusal::Modified))
            .or(root.ops.iter().rev().find_map(|&op| objection(&self.ops[op])));
        if refused.is_none() {
            for &op in &root.ops {
                (self.ops[op].spent, self.ops[op].freed) = (self.ops[op].spends, !retain_graph);
            }
            for &leaf in &root.leaves {
                for (j, grad) in self.grads[leaf].get_or_insert_default().iter_mut().enumerate() {
                    *grad += (0..LEN)
                        .map(|i| f64::from(UPSTREAM[i]) * root.jacobian[i][leaf * LEN + j])
                        .sum::<f64>();
                }
            }
        }
        refused
    }

    fn take(&mut self, on: On, step: Step, [first, second]: [Index; 2]) -> Result<()> {
        let (a, b) = (first.get(&self.values).clone(), second.get(&self.values).clone());
        let (x, y, identity) = (self.memories[a.memory].0, self.memories[b.memory].0, diagonal([1.0; LEN]));
        let product = std::array::from_fn(|i| x[i] * y[i]);
        match step {
            // Large values would drown the comparison in rounding.
            Step::Mul | Step::UnrecordedMul | Step::Exp if x.iter().any(|x| x.abs() > 2.0) => {}
            Step::Add => {
                let sum = self.allocate(std::array::from_fn(|i| x[i] + y[i]));
                self.record(a.var.add(&b.var), sum, &[(&a, &identity), (&b, &identity)], &[], false);
            }
            Step::Mul => {
                let saves = [a.tracked.then_some(b.memory), b.tracked.then_some(a.memory)];
                let (saves, out) = (Vec::from_iter(saves.into_iter().flatten()), self.allocate(product));
                self.record(a.var.mul(&b.var), out, &[(&a, &diagonal(y)), (&b, &diagonal(x))], &saves, false);
            }
            Step::Exp => {
                let out = self.allocate(x.map(f64::exp));
                self.record(a.var.exp(), out, &[(&a, &diagonal(x.map(f64::exp)))], &[out], false);
            }
            Step::Loss { in_place } => {
                let (options, ones) =
                    (XentOptions { in_place, ..Default::default() }, on.full(&[LEN], 1.0, DType::F32));
                let spread =
                    cross_entropy(&a.var, &on.tensor(&[1i64], &[]), options).and_then(|loss| loss.mul(&ones));
                let total: f64 = x.iter().map(|x| x.exp()).sum();
                let (out, saves) = (self.allocate([total.ln() - x[1]; LEN]), [a.memory]);
                let partial = |_, j: usize| x[j].exp() / total - f64::from(j == 1);
                self.record(spread, out, &[(&a, &partial)], if in_place { &[] } else { &saves }, in_place);
            }
            Step::View => self.record(a.var.narrow(0, 0, LEN), a.memory, &[(&a, &identity)], &[], false),
            Step::Detach => self.values.push(frozen(a.var.detach(), a.memory)),
            Step::UnrecordedMul => {
                let out = self.allocate(product);
                self.values.push(frozen(no_grad(|| a.var.mul(&b.var))?, out));
            }
            Step::Overwrite => {
                elementwise::fill(&Context::current(on.0)?, &a.var.value().narrow(0, 1, 1)?, 0.25)?;
                let (content, version) = &mut self.memories[a.memory];
                (content[1], *version) = (0.25, *version + 1);
            }
            Step::Backward { retain_graph } => {
                let outcome =
                    a.var.backward_with(&on.tensor(&UPSTREAM, &[LEN]), BackwardOptions { retain_graph });
                assert_eq!(refusal(&outcome), self.backward(&a, retain_graph));
            }
            Step::ZeroGrad => {
                self.values[first.index(LEAVES)].var.zero_grad()?;
                self.grads[first.index(LEAVES)] = None;
            }
        }
        Ok(())
    }

    fn assert_agrees(&self) {
        let agrees = |got: &_, expected: [f64; LEN]| {
            let largest = expected.iter().fold(1.0, |largest, value| value.abs().max(largest));
            assert_within(got, &expected.map(|value| value as f32), |_| 1e-4 * largest as f32);
        };
        self.values.iter().for_each(|value| agrees(value.var.value(), self.memories[value.memory].0));
        for (leaf, expected) in self.values.iter().zip(self.grads) {
            assert_eq!(leaf.var.grad().is_some(), expected.is_some());
            expected.into_iter().for_each(|expected| agrees(&grad(&leaf.var), expected));
        }
    }
}

fn frozen(var: Var, memory: usize) -> Value {
    Value {
        var,
        memory,
        tracked: false,
        version: None,
        jacobian: Default::default(),
        ops: [].into(),
        leaves: [].into(),
    }
}

#[test]
fn random_programs_follow_the_rules() {
    let step = prop_oneof![
        4 => Just(Step::Add),
        4 => Just(Step::Mul),
        2 => Just(Step::Exp),
        2 => Just(Step::View),
        1 => Just(Step::Detach),
        1 => Just(Step::UnrecordedMul),
        2 => any::<bool>().prop_map(|in_place| Step::Loss { in_place }),
        1 => Just(Step::Overwrite),
        6 => prop::bool::weighted(0.7).prop_map(|retain_graph| Step::Backward { retain_graph }),
        1 => Just(Step::ZeroGrad),
    ];
    let program = vec((step, any::<[Index; 2]>()), 1..40);
    on_every_device(|on| {
        let outcome =
            runner(if on.0 == backfuse::Device::Cpu { 2000 } else { 50 }).run(&program, |program| {
                let mut model = Model::new(on);
                for (step, operands) in program {
                    model.take(on, step, operands)?;
                    model.assert_agrees();
                }
                Ok(())
            });
        outcome.unwrap_or_else(|failure| panic!("on {}: {failure}", on.0));
        Ok(())
    });
}
