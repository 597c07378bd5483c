"""`run.dir` belongs to one run and one job. run.json records what makes the run what it is."""

import json
import operator
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, TypeVar

from filelock import FileLock, Timeout

from specdraft.config import Config
from specdraft.errors import UserError, require
from specdraft.files import write_json
from specdraft.ranks import World
from specdraft.records import TargetInfo
from specdraft.target.info import same_target
from specdraft.training.checkpoints import list_checkpoints

T = TypeVar("T")
VERSION = 1
LOCK_PATIENCE = 10  # seconds, for a job that is still saving on its way out
# The other keys set the run's length, speed and reports, and may change when it resumes.
TRAIN_KEYS = "batch_tokens optimizer lr weight_decay warmup_steps schedule clip held_out_tokens".split()  # noqa: SIM905
OWN_PROMPTS = "own prompts"
HASHED = {"target": "another target", "data": "other data"}


def on_main(world: World, work: Callable[[], T]) -> T:
    """Rank 0 does the work. Every rank gets its result, or its complaint."""
    outcome: Any = None
    try:
        outcome = work() if world.is_main else None
    except (UserError, OSError) as error:
        outcome = UserError(str(error))
    outcome = world.gather(outcome)[0]
    if isinstance(outcome, UserError):
        raise outcome
    return outcome


class RunFolder:
    def __init__(self, config: Config, info: TargetInfo, world: World) -> None:
        self.path, self.world = Path(config.run.dir), world
        self.settings: dict[str, Any] = {"target": info.identity, "seed": config.seed}
        if config.target.aux_layers or not config.draft.path:  # else they are that draft's, and checked once it is read
            self.settings["target.aux_layers"] = list(info.aux_layers)
        self.settings |= {f"draft.{key}": value for key, value in asdict(config.draft).items() if key != "tile_rows"}
        self.settings["draft.path"] = config.draft.path and str(Path(config.draft.path))
        self.settings |= {f"train.{key}": getattr(config.train, key) for key in TRAIN_KEYS}
        self.origins = {"target": info.path, "data": str(config.dump.path or config.data.path or OWN_PROMPTS)}

    def results(self) -> list[Path]:
        """What a new run would overwrite. A run that ended before its first step has none."""
        metrics = [path for path in self.path.glob("metrics.jsonl") if path.stat().st_size]
        return list_checkpoints(self.path) + list(self.path.glob("draft/*")) + metrics

    def has_replies(self) -> bool:
        return (self.path / "conversations.jsonl").exists()

    def compare(self) -> str | None:
        """The id of the run that the folder holds, if any. Refuses a different one."""
        results, file = self.results(), self.path / "run.json"
        if not results and not file.exists():
            return None
        try:
            old = json.loads(file.read_bytes())
            require(old["version"] <= VERSION, f"{file} has version {old['version']}: upgrade specdraft")
            differences = [
                f"{HASHED[key]} ({old['origins'][key]}, as it was when that run began)"
                if key in HASHED
                else f"{'another vocabulary: ' * (key == 'draft.vocab_size')}{key}={old['settings'][key]}, not {value}"
                for key, value in self.settings.items()
                if not (same_target if key == "target" else operator.eq)(old["settings"][key], value)
            ]
            # The data's hash would tell too, but only after every prompt has been answered.
            if self.origins["data"] == OWN_PROMPTS != old["origins"]["data"] and not self.has_replies():
                differences.append(f"other data ({old['origins']['data']})")
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            found = results[0] if results else file
            raise UserError(f"run.dir holds {found} and no readable run.json; choose another run.dir") from None
        require(
            not (results and differences),
            f"{self.path} holds a different run, with {'; '.join(differences)}. Choose another run.dir",
        )
        spent = any(self.path.glob("draft/*")) and not list_checkpoints(self.path)
        require(
            not spent, f"{self.path} holds a finished draft and no checkpoint to go on from. Choose another run.dir"
        )
        return old["id"] if results else None

    def check(self, settings: dict[str, Any] | None = None) -> None:
        self.settings |= settings or {}
        on_main(self.world, self.compare)

    def claim(self) -> str:
        """Record this run in the folder, and return its id."""

        def write() -> str:
            if (run_id := self.compare()) is None:
                run_id = uuid.uuid4().hex
                record = {"version": VERSION, "id": run_id, "origins": self.origins, "settings": self.settings}
                write_json(self.path / "run.json", record)
            return run_id

        return on_main(self.world, write)

    @contextmanager
    def locked(self) -> Iterator[None]:
        lock = FileLock(self.path / ".train.lock")
        new = self.world.is_main and not self.path.exists()

        def acquire() -> None:
            require(not self.path.is_file(), f"run.dir must be a folder, and {self.path} is a file")
            try:
                lock.acquire(LOCK_PATIENCE)
            except Timeout:
                raise UserError(f"another job is training in {self.path}") from None

        on_main(self.world, acquire)
        try:
            yield
        finally:
            unused = new and [path.name for path in self.path.glob("*")] == [".train.lock"]  # the run was refused
            lock.release()
            if unused:
                with suppress(OSError):
                    Path(lock.lock_file).unlink(missing_ok=True)
                    self.path.rmdir()
