"""A checkpoint in llama.cpp's GGUF file, which holds the config and the tokenizer too."""

import dataclasses
import re
from pathlib import Path
from typing import Any

import gguf
import jax.numpy as jnp
import numpy as np

import jax_fmha
from examples.llama import hub, weights
from examples.llama.config import Config
from examples.llama.gguf_files.tokenizer import from_metadata
from examples.llama.tokenizer import Tokenizer
from examples.llama.weights import Weight

_ARCHITECTURES = {
    "llama": ("llama", gguf.MODEL_ARCH.LLAMA),
    "qwen3": ("qwen3", gguf.MODEL_ARCH.QWEN3),
    "qwen3moe": ("qwen3_moe", gguf.MODEL_ARCH.QWEN3MOE),
}
# The name in config.json of each key of the metadata.
_KEYS = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "vocab_size": "vocab_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "rope.freq_base": "rope_theta",
    "expert_count": "num_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
}
_FILE_TYPES = {kind.value: kind.name.partition("_")[2] for kind in gguf.LlamaFileType}


def _find(source: str) -> Path:
    """A file, or `owner/repository/file.gguf` on the hub."""
    parts = source.split("/", 2)
    if Path(source).exists() or len(parts) < 3 or parts[0] in ("", ".", "..", "~"):
        return Path(source)
    all_shards = re.sub(r"-\d{5}-of-", "-*-of-", parts[2])
    return hub.download("/".join(parts[:2]), [all_shards]) / parts[2]


class GgufFile:
    def __init__(self, source: str) -> None:
        self.path = _find(source)
        self._entries = jax_fmha.load_checkpoint(self.path)
        self._architecture = self._entries.config.get("general.architecture")
        if self._architecture not in list(_ARCHITECTURES):
            raise ValueError(
                f"{self.path}: general.architecture must be {' or '.join(map(repr, _ARCHITECTURES))}, "
                f"but got {self._architecture!r}"
            )
        model_type, names = _ARCHITECTURES[self._architecture]
        self.config = self._config(model_type)
        self._names = gguf.get_tensor_name_map(names, min(self.config.layers, len(self._entries)))
        file_type = _FILE_TYPES.get(self._entries.config.get("general.file_type", 0), "quantized")
        self.method = None if file_type in ("F32", "F16", "BF16") else file_type

    def _setting(self, key: str, default: Any = None) -> Any:
        return self._entries.config.get(f"{self._architecture}.{key}", default)

    def _config(self, model_type: str) -> Config:
        entries = {name: self._setting(key) for key, name in _KEYS.items()} | {
            "model_type": model_type,
            "tie_word_embeddings": "output.weight" not in self._entries,
            "attention_bias": "blk.0.attn_q.bias" in self._entries,
            "mlp_bias": "blk.0.ffn_up.bias" in self._entries,
            "norm_topk_prob": True,  # The file has no key for it, and llama.cpp always does so.
        }
        entries["vocab_size"] = (
            len(self._entries.config.get("tokenizer.ggml.tokens", ())) or entries["vocab_size"]
        )
        config = Config.from_json(entries, self.path)
        only = {"rope.scaling.type": "none", "rope.scale_linear": 1, "rope.dimension_count": config.head_dim}
        if self._setting("rope.scaling.type") is None:
            only["rope.scaling.factor"] = 1  # With no type, it is linear.
        for key, value in only.items():
            if (own := self._setting(key, value)) != value:
                raise ValueError(
                    f"{self.path}: {self._architecture}.{key} must be {value!r}, but got {own!r}"
                )
        if "rope_freqs.weight" not in self._entries:
            return config
        divisors = weights.read(self.path, self._entries, "rope_freqs.weight", (config.head_dim // 2,))
        return dataclasses.replace(config, rope_divisors=tuple(np.asarray(divisors).tolist()))

    def tensor(self, name: str, shape: tuple[int, ...]) -> Weight:
        own_name = self._names.get_name(name, try_suffixes=(".weight", ".bias")) or name
        weight = weights.read(self.path, self._entries, own_name, shape)
        if self._architecture != "llama" or not re.search(r"\.[qk]_proj\.", name):
            return weight
        # Here RoPE's pairs are neighbours. In transformers and in our model, they are half a head apart.
        pairs = jnp.arange(shape[0]).reshape(-1, self.config.head_dim // 2, 2)
        return weights.take_outputs(weight, pairs.mT.ravel())

    def tokenizer(self, vocabulary: int) -> Tokenizer:
        return from_metadata(self.path, self._entries.config, vocabulary)
