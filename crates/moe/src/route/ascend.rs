use backfuse_aclnn::Queue;
use backfuse_tensor::Result;

use super::Pass;

pub(super) fn run(queue: Queue<'_>, pass: &Pass) -> Result<()> {
    let ([tokens, count], top_k) = ([0, 1].map(|axis| pass.logits.shape()[axis]), pass.options.top_k);
    queue.blocks(&[tokens], count).iter().try_for_each(|block| {
        let part = |tensor, width| queue.array(tensor).reshape(&[tokens, width]).block(block);
        let (logits, experts) = (part(&pass.logits, count).wide(), part(&pass.experts, top_k));
        let chosen = match pass.upstream {
            Some(_) => experts.within(count).0,
            // A stable sort, since the vendor's top-k promises nothing about ties. Neither does about NaN or -0.
            None => {
                let ranks = logits.is_nan().choose(f32::INFINITY, logits.equals(0.0).choose(0.0, &logits));
                ranks.sorted(true).1.narrow(1, 0, top_k)
            }
        };
        let best = logits.columns(&chosen);
        let largest = best.narrow(1, 0, 1);
        let terms = (&best - &largest).exp();
        let all_terms = (!pass.options.renormalise).then(|| (&logits - &largest).exp());
        let total = all_terms.as_ref().unwrap_or(&terms).sum(1);
        let chances = terms / &total;
        let Some(upstream) = &pass.upstream else {
            return experts.assign(chosen.values()).and_then(|()| part(&pass.out, top_k).assign(chances));
        };
        let (upstream, out) = (part(upstream, top_k).wide(), part(&pass.out, count));
        let expected = (&chances * &upstream).sum(1);
        match all_terms {
            Some(all_terms) => out.assign(all_terms * (-&expected / total))?,
            None => out.assign(0.0)?,
        }
        out.put_columns(&chosen, &(chances * (upstream - expected)))
    })
}
