from dataclasses import dataclass
from typing import Any

from specdraft.errors import require_positive


@dataclass
class DataConfig:
    path: Any = None  # a file, folder, glob or hub dataset, or a list of them
    max_length: int = 4096
    limit: int | None = None  # rows

    def __post_init__(self) -> None:
        require_positive("data", self, "max_length", "limit")
