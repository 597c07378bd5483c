"""The sizes and options of a draft, and how they follow from a target."""

from dataclasses import dataclass
from typing import Any

from specdraft.config.draft import DraftConfig
from specdraft.errors import require
from specdraft.records import TargetInfo

DEFAULT_ROPE_THETA = 1e6  # for targets that have no RoPE
# Both engines build the draft as a Llama layer, which rotates whole heads along one axis.
FOREIGN_ROPE_KEYS = ("mrope_section", "mrope_interleaved", "partial_rotary_factor", "type")


@dataclass(frozen=True)
class DraftSpec:
    hidden_size: int
    target_hidden_size: int
    intermediate_size: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    vocab_size: int  # the target's
    draft_vocab_size: int
    aux_layers: tuple[int, ...]
    rope_parameters: dict[str, Any]
    max_position_embeddings: int
    rms_norm_eps: float
    fc_norm: bool = False
    norm_output: bool = False
    norm_before_fc: bool = False
    norm_before_residual: bool = False
    engine: str = "vllm"  # image rows hold the placeholder's embedding for vllm and the vision vectors for sglang


def derive_rope(target: dict[str, Any], theta: float | None) -> dict[str, Any]:
    rope = target.get("rope_parameters") or {}
    rope = dict(rope.get("full_attention") or rope)  # some targets keep one set for each kind of layer
    # Longrope lists a factor for each rotated pair, so it cannot be stretched over a whole head.
    partial_longrope = rope.get("rope_type") == "longrope" and rope.get("partial_rotary_factor", 1) != 1
    if rope.get("rope_type") in (None, "mrope", "proportional") or partial_longrope:
        rope = {"rope_type": "default", "rope_theta": rope.get("rope_theta")}
    rope["rope_theta"] = float(theta or rope.get("rope_theta") or DEFAULT_ROPE_THETA)
    return {key: value for key, value in rope.items() if key not in FOREIGN_ROPE_KEYS}


def derive_spec(info: TargetInfo, config: DraftConfig, draft_vocab_size: int) -> DraftSpec:
    target, width = info.config, info.hidden_size
    if target.get("kv_lora_rank") or not target.get("num_attention_heads"):
        # Latent attention and state-space models have no head sizes that suit a Llama layer.
        head_dim = 128 if width >= 1024 else 32
        heads = max(1, width // head_dim)
        kv_heads = heads // 4 if heads % 4 == 0 else heads
    else:
        heads = target["num_attention_heads"]
        kv_heads = target.get("num_key_value_heads") or heads
        head_dim = target.get("head_dim") or width // heads
    heads, kv_heads = config.num_heads or heads, config.num_kv_heads or kv_heads
    head_dim = config.head_dim or head_dim
    require(heads % kv_heads == 0, f"draft.num_kv_heads ({kv_heads}) must divide draft.num_heads ({heads})")
    require(head_dim % 2 == 0, f"RoPE needs an even draft.head_dim, not {head_dim}")
    intermediate = target.get("intermediate_size")
    if not isinstance(intermediate, int) or intermediate <= width:  # absent, or the size of one expert
        intermediate = 3 * width
    return DraftSpec(
        hidden_size=width,
        target_hidden_size=width,
        intermediate_size=config.intermediate_size or intermediate,
        num_heads=heads,
        num_kv_heads=kv_heads,
        head_dim=head_dim,
        vocab_size=info.vocab_size,
        draft_vocab_size=draft_vocab_size,
        aux_layers=info.aux_layers,
        rope_parameters=derive_rope(target, config.rope_theta),
        max_position_embeddings=target.get("max_position_embeddings") or target.get("n_positions") or 32768,
        rms_norm_eps=target.get("rms_norm_eps") or 1e-6,
        fc_norm=config.fc_norm,
        norm_output=config.norm_output,
        norm_before_fc=config.norm_before_fc,
        norm_before_residual=config.norm_before_residual,
        engine=config.engine,
    )
