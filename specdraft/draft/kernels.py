"""The loss on CUDA: two reads of the logits, which their gradient then overwrites."""

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK = 4096


@triton.jit
def soft_cross_entropy_kernel(  # type: ignore[no-untyped-def]
    logits, probabilities, top, tokens, losses, hits, WIDTH: tl.constexpr, BLOCK: tl.constexpr
):
    row = tl.program_id(0).to(tl.int64)
    token = tl.load(tokens + row)
    logits += row * WIDTH
    probabilities += token * WIDTH
    at_top = tl.load(logits + tl.load(top + token)).to(tl.float32)
    best = at_top
    total = 0.0
    for first in range(0, WIDTH, BLOCK):
        columns = first + tl.arange(0, BLOCK)
        z = tl.load(logits + columns, mask=columns < WIDTH, other=-float("inf")).to(tl.float32)
        raised = tl.maximum(best, tl.max(z, 0))
        total = total * tl.exp(best - raised) + tl.sum(tl.exp(z - raised), 0)
        best = raised
    lse = best + tl.log(total)
    loss = 0.0
    tl.debug_barrier()  # every thread has read the top logit before any overwrites it
    for first in range(0, WIDTH, BLOCK):
        columns = first + tl.arange(0, BLOCK)
        inside = columns < WIDTH
        log_q = tl.load(logits + columns, mask=inside, other=0.0).to(tl.float32) - lse
        p = tl.load(probabilities + columns, mask=inside, other=0.0)
        loss -= tl.sum(p * log_q, 0)
        tl.store(logits + columns, (tl.exp(log_q) - p).to(logits.dtype.element_ty), mask=inside)
    tl.store(losses + row, loss)
    tl.store(hits + row, (at_top >= best).to(tl.float32))


def soft_cross_entropy(
    logits: Tensor, probabilities: Tensor, top: Tensor, tokens: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    rows, width = logits.shape
    losses, hits = (logits.new_empty(rows, dtype=torch.float32) for _ in range(2))
    if rows:
        soft_cross_entropy_kernel[(rows,)](logits, probabilities, top, tokens, losses, hits, width, BLOCK, num_warps=8)
    return losses, hits.bool(), logits
