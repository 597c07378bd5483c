from dataclasses import dataclass

from specdraft.errors import require_choice


@dataclass
class TargetConfig:
    path: str | None = None  # a folder or a hub name
    mode: str = "auto"
    dtype: str = "auto"
    aux_layers: list[int] | None = None  # the inputs of these layers
    trust_remote_code: bool = False

    def __post_init__(self) -> None:
        require_choice("target.mode", self.mode, "auto", "resident", "stream")
        require_choice("target.dtype", self.dtype, "auto", "float32", "bfloat16")


@dataclass
class ReferenceConfig:
    tokens: str | None = None
