"""Tokens/s of `specdraft train` on two one-thread CPU ranks against one, at SmolLM2's draft shape, from a dump."""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch

from benchmarks._measure import hardware

sys.path.insert(0, str(Path(__file__).parents[2] / "tests"))
from support import overrides, torchrun_line, write_tiny_target  # noqa: E402

WARM_STEPS = 2
SMOL_SHAPE = {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--steps", type=int, default=12, help="timed steps")
    parser.add_argument("--batch-tokens", type=int, default=4096)
    parser.add_argument("--vocabulary", type=int, default=8192, help="of the draft")
    parser.add_argument("--state", choices=["replicated", "sharded"], default="replicated")


def write_samples(path: Path, tokens: int, vocabulary: int) -> Path:
    """Random tokens in samples of 128 to 512, the last 65% of each supervised."""
    rng = random.Random(0)
    with path.open("w") as file:
        while tokens > 0:
            length = rng.randint(128, 512)
            mask = [int(i >= 0.35 * length) for i in range(length)]
            print(json.dumps({"input_ids": rng.choices(range(vocabulary), k=length), "loss_mask": mask}), file=file)
            tokens -= length
    return path


def run(options: argparse.Namespace) -> dict[str, Any]:
    torch.set_num_threads(1)
    steps = WARM_STEPS + options.steps
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        environment = os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
        environment["SPECDRAFT_CACHE"] = str(root / "cache")
        # The target only supplies states, so it is shallow and random.
        shape = SMOL_SHAPE | {"vocab_size": options.vocabulary, "num_hidden_layers": 4, "initializer_range": 0.02}
        keys = overrides(
            target__path=write_tiny_target(root / "target", **shape),
            target__aux_layers="[1,2,3]",
            data__path=write_samples(root / "samples.jsonl", steps * options.batch_tokens, options.vocabulary),
            dump__path=root / "dump",
            draft__vocab_size=options.vocabulary,
            train__max_steps=steps,
            train__batch_tokens=options.batch_tokens,
            train__held_out_tokens=0,
            train__state=options.state,
        )

        def launch(command: str, ranks: int) -> Path:
            run_dir = root / f"{command}{ranks}"
            line = [*torchrun_line(ranks), "-m", "specdraft", command, *keys, f"run.dir={run_dir}"]
            subprocess.run(line, env=environment, check=True, stdout=sys.stderr)
            return run_dir

        launch("dump", 2)
        rates, losses = [], []
        for ranks in (1, 2):
            lines = [json.loads(line) for line in (launch("train", ranks) / "metrics.jsonl").read_text().splitlines()]
            first, last = lines[WARM_STEPS - 1], lines[-1]
            rates.append((last["tokens"] - first["tokens"]) / (last["seconds"] - first["seconds"]))
            losses.append(last["loss"])
    return {
        "hardware": hardware(torch.device("cpu")),
        "batch_tokens": options.batch_tokens,
        "tokens_per_second": {"one_rank": rates[0], "two_ranks": rates[1]},
        "last_loss": {"one_rank": losses[0], "two_ranks": losses[1]},
        "speedup": {"value": rates[1] / rates[0], "goal": 1.8},
    }
