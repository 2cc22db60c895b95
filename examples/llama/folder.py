"""A checkpoint in the Hugging Face layout, in a folder or on the hub."""

import functools
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import tokenizers

import jax_fmha
from examples.llama import hub, weights
from examples.llama.config import Config
from examples.llama.tokenizer import Tokenizer
from examples.llama.weights import Weight

_INDEX = "model.safetensors.index.json"
_SMALL_FILES = ["*config.json", "tokenizer.json", "chat_template.jinja", _INDEX]


class Folder:
    """It downloads the weights only when one is read, so a model that cannot run is refused before that."""

    def __init__(self, source: str) -> None:
        if Path(source).is_file():
            raise ValueError(f"the model must be a folder or a .gguf file, but {source} is another file")
        self._hub_name = None if Path(source).is_dir() else source
        self.path = hub.download(source, _SMALL_FILES) if self._hub_name else Path(source)
        entries = self._json("config.json")
        self.config = Config.from_json(entries, self.path / "config.json")
        settings = entries.get("quantization_config") or entries.get("compression_config")
        settings = settings or self._json("quantize_config.json", optional=True)
        is_quantized = settings and isinstance(settings, dict)
        self.method: str | None = settings.get("quant_method", "quantized") if is_quantized else None

    def _json(self, name: str, optional: bool = False) -> dict[str, Any]:
        path = self.path / name
        if optional and not path.exists():
            return {}
        try:
            entries = json.loads(path.read_bytes())
        except ValueError as error:
            raise ValueError(f"{path} is not JSON: {error}") from error
        if not isinstance(entries, dict):
            raise ValueError(f"{path} must hold a JSON object, but holds a {type(entries).__name__}")
        return entries

    @functools.cached_property
    def _entries(self) -> Mapping[str, Weight]:
        if self._hub_name:
            shards = set(self._json(_INDEX, optional=True).get("weight_map", {}).values())
            self.path = hub.download(self._hub_name, sorted(shards) or ["*model*.safetensors"])
        return jax_fmha.load_checkpoint(self.path)

    def tensor(self, name: str, shape: tuple[int, ...]) -> Weight:
        read = functools.partial(weights.read, self.path, self._entries)
        layer, _, part = name.partition(".experts.")
        if not part:
            return read(name, shape)
        count, outputs, inputs = shape
        if (fused := f"{layer}.experts.gate_up_proj") not in self._entries:
            experts = [read(f"{layer}.experts.{i}.{part}", (outputs, inputs)) for i in range(count)]
            return weights.stack(name, experts)
        # transformers 5 can store them stacked, with the gate's outputs before the up projection's.
        if part == "down_proj.weight":
            return read(f"{layer}.experts.down_proj", shape)
        gate, up = jnp.split(jnp.asarray(read(fused, (count, 2 * outputs, inputs))), 2, axis=1)
        return gate if part == "gate_proj.weight" else up

    def tokenizer(self, vocabulary: int) -> Tokenizer:
        path = self.path / "tokenizer.json"
        settings = self._json("tokenizer_config.json", optional=True)
        try:
            codec = tokenizers.Tokenizer.from_str(path.read_text("utf-8-sig"))
        except Exception as error:  # The library raises nothing narrower.
            raise ValueError(f"cannot read {path}: {error}") from error
        codec.no_truncation()
        codec.no_padding()
        special_tokens = {
            name: token["content"] if isinstance(token, dict) else token
            for name, token in settings.items()
            if name.endswith("_token") and isinstance(token, str | dict)
        }
        stops = {codec.token_to_id(special_tokens.get("eos_token", ""))}
        for name in ("config.json", "generation_config.json"):
            ids = self._json(name, optional=True).get("eos_token_id")
            stops.update(ids if isinstance(ids, list) else [ids])
        stop_tokens = {x for x in stops if x is not None}
        return Tokenizer(codec, vocabulary, self._chat_template(settings), special_tokens, stop_tokens)

    def _chat_template(self, settings: dict[str, Any]) -> str | None:
        if (path := self.path / "chat_template.jinja").exists():
            return path.read_text("utf-8-sig")
        template = settings.get("chat_template")
        if isinstance(template, list):
            return {named["name"]: named["template"] for named in template}.get("default")
        return template
