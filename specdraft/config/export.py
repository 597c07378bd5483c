from dataclasses import dataclass


@dataclass
class ExportConfig:
    engine: str = "vllm"


@dataclass
class ParityConfig:
    reference: str | None = None
