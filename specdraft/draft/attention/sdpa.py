"""Scaled dot-product attention from plain fp32 matrix products, a block of queries at a time. Runs everywhere.

torch's fused function returns no log-sum-exp, and on the CPU it multiplies with the slower library.
"""

import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from specdraft.draft.attention.interface import Attend, Backend
from specdraft.draft.exchange import upload
from specdraft.matmul import LOG2_E, accumulate, linear

BLOCK_ROWS = {"cpu": 128, "cuda": 512}


class Sdpa(Backend):
    def __init__(self, keys: Tensor, values: Tensor, positions: np.ndarray) -> None:
        # Stored head by head, so that one head's run of rows is a dense matrix.
        keys, values = (x.transpose(0, 1).contiguous().float().transpose(0, 1) for x in (keys, values))
        super().__init__(keys, values, positions)

    def attend(self, rows: np.ndarray, learn: bool) -> Attend:
        return Blocks(self, rows)


class Blocks:
    def __init__(self, context: Sdpa, rows: np.ndarray) -> None:
        self.context, device = context, context.keys.device
        self.blocks = []
        for start, places in context.by_document(rows):
            for block in np.array_split(places, math.ceil(len(places) / BLOCK_ROWS[device.type])):
                own = rows[block]
                self.blocks.append((upload(block, device), upload(own, device), start, int(own[0]), int(own[-1]) + 1))

    def grouped(self, x: Tensor) -> Tensor:
        """[n, heads, ...] to [kv heads, n, group, ...] in fp32."""
        kv_heads = self.context.keys.shape[1]
        return x.float().unflatten(1, (kv_heads, x.shape[1] // kv_heads)).transpose(0, 1)

    def scores(self) -> Iterator[tuple[tuple[int, Tensor], tuple[slice, int], Tensor, Tensor]]:
        """For each block and head: where its queries and keys are, the queries, and scores [rows * group, keys].

        The queries are scaled so that the scores are in base 2.
        """
        queries = self.grouped(self.q) * (self.context.scale * LOG2_E)
        for places, own, start, first, end in self.blocks:
            # Only keys from the block's first row on can lie in a query's future.
            mask = torch.where(torch.arange(first, end, device=own.device) > own[:, None, None], -torch.inf, 0.0)
            for head, head_queries in enumerate(queries):
                q = head_queries.index_select(0, places).flatten(0, 1)
                scores = linear(q, self.context.keys[start:end, head])
                scores.unflatten(0, (len(places), -1))[..., first - start :].add_(mask)
                yield (head, places), (slice(start, end), head), q, scores

    def forward(self, q: Tensor) -> tuple[Tensor, Tensor]:
        self.q = q
        out, lse = q.new_empty(q.shape, dtype=torch.float32), q.new_empty(q.shape[:2], dtype=torch.float32)
        outs, lses = self.grouped(out), self.grouped(lse)
        for (head, places), keys, _, scores in self.scores():
            best = scores.amax(1, keepdim=True)
            total = scores.sub_(best).exp2_().sum(1, keepdim=True)
            attended = linear(scores, self.context.values[keys].T).div_(total)
            outs[head].index_copy_(0, places, attended.unflatten(0, (len(places), -1)))
            lses[head].index_copy_(0, places, total.log_().add_(best, alpha=1 / LOG2_E).view(len(places), -1))
        return out.to(q.dtype), lse

    def backward(self, grad: Tensor, out: Tensor, lse: Tensor) -> Tensor:
        context, q_grad = self.context, grad.new_empty(grad.shape, dtype=torch.float32)
        grads, lses, q_grads = self.grouped(grad), self.grouped(lse * LOG2_E), self.grouped(q_grad)
        means = (grads * self.grouped(out)).sum(-1)
        for (head, places), keys, q, scores in self.scores():
            out_grad = grads[head].index_select(0, places).flatten(0, 1)
            shares = scores.sub_(lses[head, places].view(-1, 1)).exp2_()
            accumulate(context.value_grads[keys], shares, out_grad)
            score_grads = linear(out_grad, context.values[keys]).sub_(means[head, places].view(-1, 1)).mul_(shares)
            accumulate(context.key_grads[keys], score_grads, q / LOG2_E)
            block_grad = linear(score_grads, context.keys[keys].T)
            q_grads[head].index_copy_(0, places, block_grad.unflatten(0, (len(places), -1)))
        return q_grad.mul_(context.scale).to(grad.dtype)
