"""Which keys each query of a causal batch sees, without a mask of queries by keys."""

from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

import backfuse

# The keyword under which a layout passes through the decoder layers.
KEYWORD = "backfuse_layout"


class Layout:
    """By default, each row is one sequence, whose queries are the last of its keys."""

    def __init__(
        self, offsets: tuple[list[int], list[int]] | None = None, kept: Tensor | None = None
    ) -> None:
        self.offsets = offsets
        """Where the sequences' queries and keys start, with the rows laid end to end."""
        self.kept = kept
        """`[batch, keys]`, false at padding."""
        self.sequences: dict[torch.device, backfuse.Sequences] = {}

    def attend(self, q: Tensor, k: Tensor, v: Tensor, window: int | None, **options: Any) -> Tensor:
        options.update(is_causal=True, window=None if window is None else (window - 1, 0))
        if self.offsets is None:
            mask = None if self.kept is None else self.kept[:, None, None, :].to(q.device)
            return backfuse.sdpa(q, k, v, mask, bottom_right=q.shape[2] != k.shape[2], **options)
        if q.device not in self.sequences:
            self.sequences[q.device] = backfuse.Sequences(*self.offsets, device=q.device)
        q, k, v, batch = in_rows(q, 1), in_rows(k, 1), in_rows(v, 1), len(q)
        out = backfuse.sdpa(q, k, v, sequences=self.sequences[q.device], **options)
        return in_rows(out, batch)


def in_rows(heads: Tensor, rows: int) -> Tensor:
    _, count, _, size = heads.shape
    return heads.transpose(1, 2).reshape(rows, -1, count, size).transpose(1, 2)


def padded(kept: Tensor) -> Layout:
    """Reads the mask. Padding at the ends of rows becomes sequences, which the fastest kernels take."""
    on_host = kept.cpu()
    if on_host.all():
        return Layout()
    tokens = kept.shape[1]
    if (on_host[:, 1:] & ~on_host[:, :-1]).sum(1).add(on_host[:, 0]).max() > 1:
        return Layout(kept=kept)
    sizes = []
    for start, count in zip(on_host.byte().argmax(1).tolist(), on_host.sum(1).tolist(), strict=True):
        # As under a mask: no query sees a padding key, and padding on the right sees the row's tokens.
        sizes += [(start, 0), (0, start), (tokens - start, count), (0, tokens - start - count)]
    queries, keys = zip(*(size for size in sizes if any(size)), strict=True)
    return Layout(([0, *accumulate(queries)], [0, *accumulate(keys)]), kept)


def packed(positions: Tensor, batch: int) -> Layout:
    """Reads the positions. A sequence starts wherever one does not follow from the one before."""
    positions = positions.cpu().expand(batch, -1)
    starts = (positions.diff(prepend=positions[:, :1]) != 1).flatten().nonzero().flatten().tolist()
    offsets = [*starts, positions.numel()]
    return Layout() if len(starts) == batch else Layout((offsets, offsets))
