from dataclasses import dataclass


@dataclass
class GenerateConfig:
    own_prompts: int = 0  # with no data.path, answer this many of the project's own prompts
    max_new_tokens: int = 1024


@dataclass
class DumpConfig:
    path: str | None = None


@dataclass
class VerifyConfig:
    samples: int = 8
