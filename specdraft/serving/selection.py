"""Which samples a replay scores, their conversations, and whether a draft was trained on them."""

import json
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from specdraft.config import Config
from specdraft.config.train import TrainConfig
from specdraft.data.chat import Chat
from specdraft.data.conversations import read_conversations
from specdraft.data.template import Unusable
from specdraft.records import Samples
from specdraft.serving.prompts import category_of, prompt_data, set_name
from specdraft.training.plan import Plan

log = logging.getLogger(__name__)


class Pick(NamedTuple):
    sample: int
    row: int  # a conversation is several samples where a later prompt does not repeat the earlier tokens
    category: str | None = None


@dataclass(frozen=True)
class Selection:
    picks: list[Pick]
    held_out: bool  # they are the samples that the first draft's run held out
    training_data: bool  # some draft was trained on some of them


def run_of(draft: str) -> Path:
    path = Path(draft).resolve()
    return next((folder for folder in (path, *path.parents[:2]) if (folder / "run.json").is_file()), path.parent)


def training_plan(draft: str, samples: Samples) -> Plan | None:
    """How the draft's run divided these samples, if it was trained on them."""
    try:
        settings = json.loads((run_of(draft) / "run.json").read_bytes())["settings"]
        digest, tokens, seed = settings["data"], settings["train.held_out_tokens"], settings["seed"]
    except (FileNotFoundError, ValueError, KeyError, TypeError):  # the draft lies in no run of ours
        return None
    return Plan(samples, TrainConfig(held_out_tokens=tokens), seed) if digest == samples.digest else None


def labelled(config: Config, chat: Chat, samples: Samples) -> list[Pick]:
    """The samples with their rows of eval.prompts. Empty if they were not made from those rows."""
    picks: list[Pick] = []
    for row, conversation in enumerate(read_conversations(prompt_data(config))):
        try:
            encoded = chat.encode(conversation, set())
        except Unusable:
            continue
        for one in encoded:
            index = len(picks)
            if index == len(samples) or (config.dump.path and samples[index].input_ids.tolist() != one.ids.tolist()):
                return []
            picks.append(Pick(index, row, category_of(conversation)))
    return picks


def select(config: Config, chat: Chat, samples: Samples, drafts: Sequence[str]) -> Selection:
    prompts, plans = config.eval.prompts, [training_plan(draft, samples) for draft in drafts]
    held_out = sorted(plans[0].held_out.tolist()) if plans[0] and not prompts else []
    picks = labelled(config, chat, samples) if prompts and not set_name(prompts) else []
    if prompts and not picks:
        log.warning("eval.prompts is ignored: it does not hold the conversations of dump.path.")
    picks = picks or [Pick(index, index) for index in (held_out or range(len(samples)))[: config.eval.limit]]
    chosen = {pick.sample for pick in picks}
    trained = any(plan and not chosen.isdisjoint(plan.train.tolist()) for plan in plans)
    return Selection(picks, bool(held_out), trained)
