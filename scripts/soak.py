"""Kill a training job again and again, and check that it ends with the weights and losses of an unbroken one.

    python scripts/soak.py [--kills 30] [--ranks 1] [key=value ...]

By default the job trains for a tiny random target; keys such as target.path and data.path replace its own.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
from support import torchrun_line, write_chats, write_tiny_target  # noqa: E402

STEPS_A_KILL = 8  # so many that the run outlasts its kills
SAVE_EVERY = 3
MOMENTS = ("in a step", "in a save", "in a step", "in a save", "at start-up")


def start(keys: list[str], ranks: int, run_dir: Path) -> subprocess.Popen[bytes]:
    launcher = torchrun_line(ranks) if ranks > 1 else [sys.executable]
    line = [*launcher, "-m", "specdraft", "train", *keys, f"run.dir={run_dir}"]
    with run_dir.with_suffix(".log").open("ab") as log:
        return subprocess.Popen(line, stdout=log, stderr=log)


def finish(job: subprocess.Popen[bytes], run_dir: Path) -> None:
    if job.wait():
        sys.exit(f"the job failed:\n{run_dir.with_suffix('.log').read_text()[-4000:]}")


def kill(job: subprocess.Popen[bytes], ranks: list[psutil.Process]) -> None:
    job.kill()
    for rank in ranks:
        with suppress(psutil.NoSuchProcess):
            rank.kill()
    job.wait()


def last_write(run_dir: Path) -> int:
    return max((path.stat().st_mtime_ns for path in run_dir.glob("metrics.jsonl")), default=0)


def is_saving(run_dir: Path) -> bool:
    return any(run_dir.glob("checkpoints/.step-*"))


def kill_at(moment: str, job: subprocess.Popen[bytes], run_dir: Path, start_up: float, rng: random.Random) -> float:
    """Returns how long the job took to start, as far as is known."""
    began, before = time.monotonic(), last_write(run_dir)
    if moment == "at start-up":
        time.sleep(rng.uniform(0, start_up))
        kill(job, psutil.Process(job.pid).children(recursive=True))
        return start_up
    while job.poll() is None and last_write(run_dir) == before:
        time.sleep(0.005)
    start_up = time.monotonic() - began
    ranks = psutil.Process(job.pid).children(recursive=True) if job.poll() is None else []
    for _ in range(rng.randint(1, STEPS_A_KILL - 1)):
        began, before = time.monotonic(), last_write(run_dir)
        while job.poll() is None and last_write(run_dir) == before:
            time.sleep(0.002)
    if moment == "in a step":
        time.sleep(rng.uniform(0, min(1, time.monotonic() - began)))
    else:
        while job.poll() is None and not is_saving(run_dir):
            time.sleep(0.001)
        time.sleep(rng.expovariate(100))
    if job.poll() is not None:
        finish(job, run_dir)
        sys.exit("the run ended before its kills did: raise train.max_steps")
    kill(job, ranks)
    return start_up


def outcome(run_dir: Path) -> tuple[bytes, list[tuple[int, float, float | None]]]:
    lines = map(json.loads, (run_dir / "metrics.jsonl").read_text().splitlines())
    curve = [(line["step"], line["loss"], line.get("accept_length")) for line in lines]
    return (run_dir / "draft/model.safetensors").read_bytes(), curve


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=30)
    parser.add_argument("--ranks", type=int, default=1)
    parser.add_argument("--seed", type=int, default=0, help="of the moments of the kills")
    parser.add_argument("keys", nargs="*", help="for `specdraft train`")
    options = parser.parse_args()
    rng = random.Random(options.seed)
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        # Only CPU ranks repeat bit for bit.
        os.environ.update(CUDA_VISIBLE_DEVICES="", GLOO_SOCKET_IFNAME="lo", SPECDRAFT_CACHE=str(root / "cache"))
        keys = [
            f"target.path={write_tiny_target(root / 'target')}",
            f"data.path={write_chats(root / 'chats.jsonl', 200)}",
        ]
        keys += [f"train.max_steps={STEPS_A_KILL * (options.kills + 3)}", f"train.save_every={SAVE_EVERY}"]
        keys += ["train.eval_every=10", "train.batch_tokens=512", *options.keys]
        unbroken, broken = root / "unbroken", root / "broken"
        finish(start(keys, options.ranks, unbroken), unbroken)

        start_up, cut_saves = 0.0, 0
        for number in range(options.kills):
            moment = MOMENTS[number % len(MOMENTS)]
            start_up = kill_at(moment, start(keys, options.ranks, broken), broken, start_up, rng)
            cut_saves += moment != "at start-up" and is_saving(broken)
            newest = max((path.name for path in broken.glob("checkpoints/step-*")), default="none")
            print(f"kill {number + 1} {moment}; newest checkpoint: {newest}", flush=True)
        finish(start(keys, options.ranks, broken), broken)

        (weights, curve), (our_weights, our_curve) = outcome(unbroken), outcome(broken)
        result = {"kills": options.kills, "ranks": options.ranks, "steps": len(curve), "saves_cut_short": cut_saves}
        result |= {"same_weights": weights == our_weights, "same_metrics": curve == our_curve}
    print(json.dumps(result, indent=2))
    sys.exit(not (result["same_weights"] and result["same_metrics"]))


if __name__ == "__main__":
    main()
