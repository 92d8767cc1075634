//! A norm of each row of a matrix, by the vendor's operators where they can round as the formula does.

use std::cell::OnceCell;

use backfuse_aclnn::{
    Array, Queue,
    operators::{LayerNorm, LayerNormBackward, Mul, RmsNorm, RmsNormGrad},
};
use backfuse_tensor::{DType, Result, Tensor};

use crate::{
    Casting,
    options::{Formula, Kind},
};

/// A formula with its parameters.
pub struct Rows<'a> {
    queue: Queue<'a>,
    formula: Formula,
    width: usize,
    weight: Option<Array<'a>>,
    bias: Option<Array<'a>>,
    gain: OnceCell<Array<'a>>,
}

/// One number for each row, in f32.
struct Statistics<'a> {
    /// Of LayerNorm.
    means: Option<Array<'a>>,
    factors: Array<'a>,
}

impl<'a> Rows<'a> {
    /// For rows of `width`.
    pub fn new(
        queue: Queue<'a>,
        formula: Formula,
        width: usize,
        [weight, bias]: [Option<&Tensor>; 2],
    ) -> Rows<'a> {
        Rows {
            queue,
            formula,
            width,
            weight: queue.optional(weight),
            bias: queue.optional(bias),
            gain: OnceCell::new(),
        }
    }

    /// Into a dense `out`, in f32 or the formula's dtype.
    pub fn forward(&self, x: &Array<'a>, out: &Array<'a>) -> Result<()> {
        let Rows { queue, formula, .. } = self;
        if !self.is_fused() {
            let (centred, factors) = self.centre(x);
            let weighted = self.normalised(&centred, &factors) * self.gain();
            return out.assign(self.bias.iter().fold(weighted, |weighted, bias| weighted + bias));
        }
        if formula.kind == Kind::Layer {
            // The vendor documents f32 statistics only for an f32 input.
            return out.assign(
                queue.produce(x.shape(), DType::F32, |y| {
                    self.run_vendors(&x.wide(), self.gain(), y).map(drop)
                }),
            );
        }
        if formula.casting != Casting::Llama || formula.dtype == DType::F32 {
            return self.run_vendors(&x.cast(out.dtype()), self.gain(), out).map(drop);
        }
        // The vendor rounds only after the weight, so it is given none.
        let ones = queue.full(&[self.width], 1.0, x.dtype());
        if self.weight.is_none() && out.dtype() == x.dtype() {
            return self.run_vendors(x, &ones, out).map(drop);
        }
        let normalised = queue.produce(x.shape(), x.dtype(), |y| self.run_vendors(x, &ones, y).map(drop));
        match &self.weight {
            Some(weight) if formula.offset == 0.0 && [weight.dtype(), out.dtype()] == [x.dtype(); 2] => {
                Mul::run(*queue, &normalised, weight, out)
            }
            _ => out.assign(normalised * self.gain()),
        }
    }

    /// Writes those of the dense outputs that are given. `of_sum` is added to the gradient of `x`, and the
    /// weight's is an f32 vector. `upstream` is in f32 or the formula's dtype.
    pub fn backward(
        &self,
        x: &Array<'a>,
        upstream: &Array<'a>,
        of_sum: Option<&Array<'a>>,
        [grad_x, grad_weight]: [Option<Array<'a>>; 2],
    ) -> Result<()> {
        let Rows { queue, formula, .. } = self;
        let store = |grad: Array<'a>, out: &Array<'a>| {
            out.assign(of_sum.into_iter().fold(grad, |grad, more| grad + more))
        };
        if grad_x.is_none() && grad_weight.is_none() {
            return Ok(());
        }
        if !self.is_fused() {
            let ((centred, factors), upstream) = (self.centre(x), upstream.wide());
            grad_weight.iter().try_for_each(|sums| {
                sums.assign((&upstream * self.normalised(&centred, &factors)).sum(0).flat())
            })?;
            return grad_x.map_or(Ok(()), |out| {
                let m = upstream * self.gain();
                let along_x = &factors * &factors * self.mean(&(&m * &centred));
                let m = if formula.kind == Kind::Layer { &m - self.mean(&m) } else { m };
                store(factors * (m - centred * along_x), &out)
            });
        }

        let dtype = if formula.kind == Kind::Layer { DType::F32 } else { upstream.dtype() };
        let (x, upstream) = (x.cast(dtype), upstream.cast(dtype));
        let direct = grad_x.clone().filter(|out| out.dtype() == dtype);
        // This takes forward's result, which nobody wants, and then the gradient.
        let grad = direct.clone().unwrap_or_else(|| queue.empty(x.shape(), dtype));
        let Statistics { means, factors } = self.run_vendors(&x, self.gain(), &grad)?;
        if let Some(means) = means {
            let (wanted, width) = ([grad_x.is_some(), grad_weight.is_some(), false], [self.width as i64]);
            let (to_x, to_weight) = (wanted[0].then_some(&grad), grad_weight.as_ref());
            LayerNormBackward::run(
                *queue,
                &upstream,
                &x,
                &width,
                &means,
                &factors,
                self.gain(),
                &wanted,
                to_x,
                to_weight,
            )?;
        } else {
            let sums = grad_weight.unwrap_or_else(|| queue.empty(&[self.width], DType::F32));
            RmsNormGrad::run(*queue, &upstream, &x, &factors, self.gain(), &grad, &sums)?;
        }
        match direct {
            Some(out) => of_sum.map_or(Ok(()), |more| out.add_assign(more)),
            None => grad_x.map_or(Ok(()), |out| store(grad, &out)),
        }
    }

    /// The offset plus the weight, in f32.
    fn gain(&self) -> &Array<'a> {
        self.gain.get_or_init(|| match &self.weight {
            Some(weight) if self.formula.offset == 0.0 => weight.wide(),
            Some(weight) => weight + self.formula.offset,
            None => self.queue.full(&[self.width], self.formula.offset, DType::F32),
        })
    }

    /// No operator rounds the factor.
    fn is_fused(&self) -> bool {
        match self.formula {
            Formula { kind: Kind::Layer, .. } => LayerNorm::is_usable() && LayerNormBackward::is_usable(),
            Formula { casting: Casting::None, dtype: DType::Bf16 | DType::F16, .. } => false,
            _ => RmsNorm::is_usable() && RmsNormGrad::is_usable(),
        }
    }

    fn run_vendors(&self, x: &Array<'a>, gain: &Array<'a>, y: &Array<'a>) -> Result<Statistics<'a>> {
        let (queue, eps, column) =
            (self.queue, self.formula.eps, || self.queue.empty(&[x.shape()[0], 1], DType::F32));
        let (means, factors) = ((self.formula.kind == Kind::Layer).then(column), column());
        let (width, bias) = ([self.width as i64], self.bias.as_ref().map(Array::wide));
        match &means {
            Some(means) => LayerNorm::run(queue, x, &width, gain, bias.as_ref(), eps, y, means, &factors),
            None => RmsNorm::run(queue, x, gain, eps, y, &factors),
        }
        .map(|()| Statistics { means, factors })
    }

    /// The centred rows, and the inverse of each one's root mean square.
    fn centre(&self, x: &Array<'a>) -> (Array<'a>, Array<'a>) {
        let x = x.wide();
        let centred = if self.formula.kind == Kind::Layer { &x - self.mean(&x) } else { x };
        let factors = (self.mean(&(&centred * &centred)) + self.formula.eps).sqrt().recip();
        (
            centred,
            if self.formula.casting == Casting::None { factors.rounded(self.formula.dtype) } else { factors },
        )
    }

    fn normalised(&self, centred: &Array<'a>, factors: &Array<'a>) -> Array<'a> {
        let values = centred * factors;
        if self.formula.casting == Casting::Llama { values.rounded(self.formula.dtype) } else { values }
    }

    fn mean(&self, terms: &Array<'a>) -> Array<'a> {
        terms.sum(1) / self.width as f32
    }
}
