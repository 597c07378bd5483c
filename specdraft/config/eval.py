from dataclasses import dataclass


@dataclass
class EvalConfig:
    prompts: str | None = None
    steps: int = 3  # draft tokens a round
    max_new_tokens: int = 128
    temperature: float = 0.0
