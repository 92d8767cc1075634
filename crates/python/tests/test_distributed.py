"""The vocabulary split over two processes, each of which runs this file."""

import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from cases import differentiate
from torch.testing import assert_close

import backfuse as bf


@pytest.mark.full
def test_two_ranks_give_the_loss_and_gradients_of_one(device):
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    ran = subprocess.run(
        [*command, "--local-addr=127.0.0.1", __file__, str(device)], capture_output=True, text=True
    )
    assert ran.returncode == 0 and ran.stdout.count("agreed") == 2, ran.stderr


def rank_main(device):
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    group, own = dist.group.WORLD, [slice(0, 30), slice(30, 37)][dist.get_rank()]
    hidden, weight = (torch.randn(shape, device=device, requires_grad=True) for shape in [(9, 16), (37, 16)])
    target = torch.tensor([0, 36, -100, 29, 30, 5, 31, 7, 8], device=device)
    [loss], [of_hidden, of_weight] = differentiate(
        lambda h, w: F.cross_entropy(F.linear(h, w), target, label_smoothing=0.1), [hidden, weight]
    )
    shard, options = weight[own].detach().requires_grad_(), {"label_smoothing": 0.1, "group": group}

    def fused(h, w):
        return bf.linear_cross_entropy(h, w, target, most_tokens=4, **options)

    for function in [fused, torch.compile(fused, fullgraph=True, backend="aot_eager")]:
        assert_close(differentiate(function, [hidden, shard]), ([loss], [of_hidden, of_weight[own]]))
    from_logits = differentiate(lambda w: bf.cross_entropy(F.linear(hidden, w), target, **options), [shard])
    assert_close(from_logits, ([loss], [of_weight[own]]))
    with pytest.raises(ValueError, match="the same targets on every rank"):
        bf.linear_cross_entropy(hidden, shard, target.roll(dist.get_rank()), group=group)
    dist.destroy_process_group()
    print("agreed")


if __name__ == "__main__":
    rank_main(sys.argv[1])
