"""A model's sizes and options, from the entries of a config.json."""

import dataclasses
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import numpy as np

_ARCHITECTURES = {
    "llama": "LlamaForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "qwen3_moe": "Qwen3MoeForCausalLM",
}
# The only supported values. They are also the defaults.
_ONLY_VALUES = {
    "hidden_act": "silu",
    "partial_rotary_factor": 1,
    "rope_interleaved": False,
    "use_sliding_window": False,
}


def _require(name: str, value: Any, *allowed: Any) -> None:
    if value not in allowed:
        raise ValueError(f"{name} must be {' or '.join(map(repr, allowed))}, but got {value!r}")


def _positive(entries: Mapping[str, Any], name: str, default: float | None = None, kind: type = int) -> Any:
    value: Any = default if entries.get(name) is None else entries[name]
    if type(value) not in (int, kind) or not value > 0:
        raise ValueError(f"{name} must be a positive {kind.__name__}, but got {value!r}")
    return value


def _flag(entries: Mapping[str, Any], name: str) -> bool:
    _require(name, entries.get(name, False), True, False)
    return bool(entries.get(name))


def _frequencies(theta: float, head_dim: int) -> np.ndarray:
    return float(theta) ** -(np.arange(0, head_dim, 2) / head_dim)


def _rope(entries: Mapping[str, Any], head_dim: int) -> tuple[float, tuple[float, ...] | None]:
    # transformers 5 writes rope_parameters, with the theta inside. Earlier releases write rope_scaling.
    rope = entries.get("rope_scaling") or entries.get("rope_parameters") or {}
    if not isinstance(rope, Mapping):
        raise ValueError(f"the rope options must be an object, but got {rope!r}")
    kind = rope.get("rope_type", rope.get("type", "default"))
    _require("rope_type", kind, "default", "llama3")
    _require("partial_rotary_factor", rope.get("partial_rotary_factor", 1), 1)
    theta = _positive({**entries, **rope}, "rope_theta", 10_000, float)
    if kind == "default":
        return theta, None
    # Llama 3.1 divides low frequencies by `factor`, and leaves high ones unchanged.
    names = "factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"
    factor, low, high, context = (_positive(rope, name, kind=float) for name in names)
    kept = np.interp(_frequencies(theta, head_dim) * context / (2 * math.pi), [low, high], [0, 1])
    return theta, tuple((1 / (kept + (1 - kept) / factor)).tolist())


@dataclasses.dataclass(frozen=True)
class Experts:
    count: int
    per_token: int
    width: int
    normalized: bool  # Whether the shares of a token's experts are scaled to sum to 1.
    layer_step: int
    dense_layers: tuple[int, ...]

    def are_in(self, layer: int) -> bool:
        return (layer + 1) % self.layer_step == 0 and layer not in self.dense_layers


def _experts(entries: Mapping[str, Any]) -> Experts | None:
    count = entries.get("num_local_experts", entries.get("num_experts"))  # transformers 5 writes the first.
    if entries["model_type"] != "qwen3_moe" or count == 0:
        _require(f"num_experts of {entries['model_type']}", count, None, 0)
        return None
    count, per_token = (
        _positive({"num_experts": count}, "num_experts"),
        _positive(entries, "num_experts_per_tok"),
    )
    if per_token > count:
        raise ValueError(f"num_experts_per_tok must be at most the {count} experts, but got {per_token}")
    dense_layers = entries.get("mlp_only_layers") or []
    if not isinstance(dense_layers, list) or any(type(layer) is not int for layer in dense_layers):
        raise ValueError(f"mlp_only_layers must be a list of ints, but got {dense_layers!r}")
    return Experts(
        count=count,
        per_token=per_token,
        width=_positive(entries, "moe_intermediate_size"),
        normalized=_flag(entries, "norm_topk_prob"),
        layer_step=_positive(entries, "decoder_sparse_step", 1),
        dense_layers=tuple(dense_layers),
    )


@dataclasses.dataclass(frozen=True)
class Config:
    vocabulary: int
    width: int
    mlp_width: int
    layers: int
    query_heads: int
    key_heads: int
    head_dim: int
    longest_context: int
    norm_epsilon: float = 1e-5
    rope_theta: float = 10_000
    rope_divisors: tuple[float, ...] | None = None  # One for each frequency.
    tied_embeddings: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    experts: Experts | None = None

    @classmethod
    def from_json(cls, entries: Mapping[str, Any], path: Path) -> Self:
        """Raises a ValueError that names the file and any unsupported setting."""
        try:
            return cls._from_entries(entries)
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from error

    @classmethod
    def _from_entries(cls, entries: Mapping[str, Any]) -> Self:
        """The defaults are those of transformers' Llama."""
        _require("model_type", entries.get("model_type"), *_ARCHITECTURES)
        for name, only in (_ONLY_VALUES | {"architectures": [_ARCHITECTURES[entries["model_type"]]]}).items():
            if entries.get(name) is not None:
                _require(name, entries[name], only)
        width, query_heads = _positive(entries, "hidden_size"), _positive(entries, "num_attention_heads")
        key_heads = _positive(entries, "num_key_value_heads", query_heads)
        head_dim = _positive(entries, "head_dim", width // query_heads)
        if query_heads % key_heads:
            raise ValueError(
                f"num_key_value_heads must divide the {query_heads} attention heads, but got {key_heads}"
            )
        if head_dim % 2:
            raise ValueError(f"head_dim must be even, but got {head_dim}")
        rope_theta, rope_divisors = _rope(entries, head_dim)
        return cls(
            vocabulary=_positive(entries, "vocab_size"),
            width=width,
            mlp_width=_positive(entries, "intermediate_size"),
            layers=_positive(entries, "num_hidden_layers"),
            query_heads=query_heads,
            key_heads=key_heads,
            head_dim=head_dim,
            longest_context=_positive(entries, "max_position_embeddings", 2048),
            norm_epsilon=_positive(entries, "rms_norm_eps", 1e-6, float),
            rope_theta=rope_theta,
            rope_divisors=rope_divisors,
            tied_embeddings=_flag(entries, "tie_word_embeddings"),
            attention_bias=_flag(entries, "attention_bias"),
            mlp_bias=_flag(entries, "mlp_bias"),
            qk_norm=entries["model_type"] != "llama",
            experts=_experts(entries),
        )

    @property
    def rope_frequencies(self) -> np.ndarray:
        """Radians per position, for each pair of a head's dims."""
        return (_frequencies(self.rope_theta, self.head_dim) / (self.rope_divisors or 1)).astype(np.float32)

    def check_context(self, tokens: int) -> None:
        if tokens > self.longest_context:
            raise ValueError(
                f"the model's context holds {self.longest_context:,} tokens, but {tokens:,} are asked for"
            )
