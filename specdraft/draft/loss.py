"""The teacher, and the head, loss and head gradient as one pass that keeps no logits."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from specdraft.draft.weights import Matrix
from specdraft.matmul import LOG2_E
from specdraft.records import TargetEnds

TEACHER_CHUNK = {"cpu": 4096, "cuda": 32768}  # tokens of the target's vocabulary at a time
HEAD_CHUNK = {"cpu": 1 << 21, "cuda": 1 << 27}  # logits at a time


@dataclass(frozen=True)
class Lesson:
    """The target's view of n rows."""

    probabilities: Tensor  # [n, Vd] fp32, over the draft vocabulary
    top: Tensor  # [n] the likeliest draft token
    reachable: Tensor  # [n] whether that is the target's top token
    agrees: Tensor  # [n] whether the data's next token is the target's top token


class Teacher:
    def __init__(self, ends: TargetEnds, token_ids: Tensor) -> None:
        size = TEACHER_CHUNK[token_ids.device.type]
        self.vocab_size = len(token_ids)
        self.chunks = []
        for first in range(0, len(ends.head), size):
            rows = slice(first, first + size)
            part = replace(ends, head=ends.head[rows], bias=None if ends.bias is None else ends.bias[rows])
            places = ((first <= token_ids) & (token_ids < first + size)).nonzero()[:, 0]
            self.chunks.append((first, part, places, token_ids[places] - first))

    def __call__(self, final: Tensor, labels: Tensor) -> Lesson:
        inside = final.new_empty(len(final), self.vocab_size, dtype=torch.float32)
        best = inside.new_full((len(final),), -torch.inf)
        chosen = best.clone()
        for first, part, places, columns in self.chunks:
            logits = part.logits(final)
            best = torch.maximum(best, logits.amax(1))
            at_label = logits.gather(1, (labels - first).clamp(0, len(part.head) - 1)[:, None])[:, 0]
            chosen = torch.where(labels >= first, at_label, chosen)
            inside.index_copy_(1, places, logits.index_select(1, columns).float())
        best_inside, top = inside.max(1)
        return Lesson(inside.softmax(1), top, best_inside >= best, chosen >= best)


def soft_cross_entropy(logits: Tensor, lesson: Lesson, tokens: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's loss against lesson row `tokens[i]`, whether it has the same top token, and the logits' gradient."""
    if logits.is_cuda:
        from specdraft.draft import kernels  # Triton comes with CUDA builds of torch only

        return kernels.soft_cross_entropy(logits, lesson.probabilities, lesson.top, tokens)
    z, p = logits.float(), lesson.probabilities.index_select(0, tokens)
    best = z.amax(1, keepdim=True)
    hits = (z.gather(1, lesson.top[tokens, None]) >= best)[:, 0]
    z.sub_(best).mul_(LOG2_E)
    expected = torch.linalg.vecdot(p, z) / LOG2_E
    total = z.exp2_().sum(1, keepdim=True)
    return total[:, 0].log() - expected, hits, z.mul_(1 / total).sub_(p).to(logits.dtype)


def head_loss(head: Matrix, inputs: Tensor, lesson: Lesson, tokens: Tensor, weights: Tensor) -> tuple[Tensor, ...]:
    """Losses [n], hits [n], and the gradient of the weighted sum of losses for `inputs` [n, H]."""
    rows = max(1, HEAD_CHUNK[inputs.device.type] // len(head.value))
    results = []
    for x, token, weight in zip(inputs.split(rows), tokens.split(rows), weights[:, None].split(rows), strict=True):
        losses, hits, grad = soft_cross_entropy(head(x), lesson, token)
        # The weights go on the narrow side of both products.
        results.append((losses, hits, head.backward(grad, (x * weight).to(x.dtype)).mul_(weight)))
        head.settle()
    return tuple(torch.cat(parts) for parts in zip(*results, strict=True))
