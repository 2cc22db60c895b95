"""A model's sizes and options, from its config.json."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, Self

import numpy as np

# The only supported values. They are also the defaults.
_ONLY_VALUES = {
    "architectures": ["LlamaForCausalLM"],
    "hidden_act": "silu",
    "partial_rotary_factor": 1,
    "rope_interleaved": False,
    "quantization_config": None,
}


def _require(name: str, value: Any, *allowed: Any) -> None:
    if value not in allowed:
        raise ValueError(
            f"{name} in config.json must be {' or '.join(map(repr, allowed))}, but got {value!r}"
        )


def _positive(entries: Mapping[str, Any], name: str, default: float | None = None, kind: type = int) -> Any:
    value: Any = default if entries.get(name) is None else entries[name]
    if type(value) not in (int, kind) or not value > 0:
        raise ValueError(f"{name} in config.json must be a positive {kind.__name__}, but got {value!r}")
    return value


def _flag(entries: Mapping[str, Any], name: str) -> bool:
    _require(name, entries.get(name, False), True, False)
    return bool(entries.get(name))


@dataclasses.dataclass(frozen=True)
class RopeScaling:
    """Llama 3.1's RoPE scaling: low frequencies are divided by `factor`, and high ones are unchanged."""

    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_max_position_embeddings: float

    def __call__(self, frequencies: np.ndarray) -> np.ndarray:
        turns = frequencies * self.original_max_position_embeddings / (2 * math.pi)
        kept = np.interp(turns, [self.low_freq_factor, self.high_freq_factor], [0, 1])
        return frequencies * (kept + (1 - kept) / self.factor)


def _rope(entries: Mapping[str, Any]) -> tuple[float, RopeScaling | None]:
    # transformers 5 writes rope_parameters, with the theta inside. Earlier releases write rope_scaling.
    rope = entries.get("rope_scaling") or entries.get("rope_parameters") or {}
    if not isinstance(rope, Mapping):
        raise ValueError(f"the rope options in config.json must be an object, but got {rope!r}")
    kind = rope.get("rope_type", rope.get("type", "default"))
    _require("rope_type", kind, "default", "llama3")
    _require("partial_rotary_factor", rope.get("partial_rotary_factor", 1), 1)
    theta = _positive({**entries, **rope}, "rope_theta", 10_000, float)
    if kind == "default":
        return theta, None
    return theta, RopeScaling(*(_positive(rope, f.name, kind=float) for f in dataclasses.fields(RopeScaling)))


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
    rope_scaling: RopeScaling | None = None
    tied_embeddings: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False

    @classmethod
    def from_json(cls, entries: Mapping[str, Any]) -> Self:
        """Raises a ValueError that names any unsupported setting. Defaults are transformers'."""
        _require("model_type", entries.get("model_type"), "llama")
        for name, only in _ONLY_VALUES.items():
            if entries.get(name) is not None:
                _require(name, entries[name], only)
        width, query_heads = _positive(entries, "hidden_size"), _positive(entries, "num_attention_heads")
        key_heads = _positive(entries, "num_key_value_heads", query_heads)
        head_dim = _positive(entries, "head_dim", width // query_heads)
        if query_heads % key_heads:
            raise ValueError(
                f"num_key_value_heads in config.json must divide the {query_heads} attention heads, "
                f"but got {key_heads}"
            )
        if head_dim % 2:
            raise ValueError(f"head_dim in config.json must be even, but got {head_dim}")
        rope_theta, rope_scaling = _rope(entries)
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
            rope_scaling=rope_scaling,
            tied_embeddings=_flag(entries, "tie_word_embeddings"),
            attention_bias=_flag(entries, "attention_bias"),
            mlp_bias=_flag(entries, "mlp_bias"),
        )

    @property
    def rope_frequencies(self) -> np.ndarray:
        """Radians per position, for each pair of a head's dims."""
        frequencies = float(self.rope_theta) ** -(np.arange(0, self.head_dim, 2) / self.head_dim)
        return (self.rope_scaling(frequencies) if self.rope_scaling else frequencies).astype(np.float32)

    def check_context(self, tokens: int) -> None:
        if tokens > self.longest_context:
            raise ValueError(
                f"the model's context holds {self.longest_context:,} tokens, but {tokens:,} are asked for"
            )
