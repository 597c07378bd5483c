"""The target's distribution over the draft vocabulary, from its final states."""

import itertools
from dataclasses import dataclass

import torch
from torch import Tensor

from specdraft.records import TargetEnds

CHUNK = {"cpu": 4096, "cuda": 32768}  # tokens of the target's vocabulary at a time


@dataclass(frozen=True)
class Lesson:
    """The target's view of n rows."""

    probabilities: Tensor  # [n, Vd] fp32, over the draft vocabulary
    top: Tensor  # [n] the likeliest draft token
    reachable: Tensor  # [n] whether that is the target's top token
    agrees: Tensor  # [n] whether the data's next token is the target's top token


class Teacher:
    """Unless `exact`, it seeks the top token only among the draft's tokens and the data's next token.

    That spares most of the target's head, and is the same on the target's own greedy text.
    """

    def __init__(self, ends: TargetEnds, token_ids: Tensor, exact: bool) -> None:
        self.ends, self.inside = ends, ends.only(token_ids)
        everything = torch.arange(len(ends.head), device=token_ids.device)
        others = everything[~torch.isin(everything, token_ids)]
        self.places = torch.cat([token_ids, others]).argsort()  # of each token, with the draft's first
        chunks = others.split(CHUNK[others.device.type]) if exact and len(others) else ()
        self.outside = [ends.only(chunk) for chunk in chunks]

    def __call__(self, final: Tensor, labels: Tensor) -> Lesson:
        inside = self.inside.logits(final)
        best_inside, top = inside.max(1)
        best, places = best_inside, self.places[labels]
        chosen = self.ends.only(labels).paired_logits(final)
        # Where it can, a label's logit comes from the same product as its rivals', so that rounding decides nothing.
        for logits in itertools.chain([inside], (part.logits(final) for part in self.outside)):
            inner = places.clamp(0, logits.shape[1] - 1)
            chosen = torch.where(inner == places, logits.gather(1, inner[:, None])[:, 0], chosen)
            best = best if logits is inside else torch.maximum(best, logits.amax(1))
            places = places - logits.shape[1]
        best = torch.maximum(best, chosen)
        return Lesson(inside.softmax(1, dtype=torch.float32), top, best_inside >= best, chosen >= best)
