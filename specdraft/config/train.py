from dataclasses import dataclass


@dataclass
class RunConfig:
    dir: str = "runs/default"


@dataclass
class TrainConfig:
    epochs: int = 1
    max_steps: int | None = None
    batch_tokens: int | None = None  # per optimizer step, over all ranks
    save_every: int | None = None
