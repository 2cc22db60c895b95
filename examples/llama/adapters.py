"""LoRA adapters in a safetensors file, with the quantization that they were trained on."""

import dataclasses
import json
from pathlib import Path

import safetensors.flax
from flax import nnx

import jax_fmha
from examples.llama.layers import Quantization
from examples.llama.model import Llama

_KEY = "quantization"


def save(path: Path, model: Llama, quantization: Quantization) -> None:
    factors = jax_fmha.to_state_dict(nnx.state(model, nnx.LoRAParam))
    path.write_bytes(safetensors.flax.save(factors, {_KEY: json.dumps(dataclasses.asdict(quantization))}))


def quantization_of(path: Path) -> Quantization:
    try:
        with safetensors.safe_open(path, framework="flax") as file:
            return Quantization(**json.loads(file.metadata()[_KEY]))
    except (safetensors.SafetensorError, KeyError, TypeError) as error:
        raise ValueError(f"{path} must hold adapters that examples.finetune wrote") from error


def restore(path: Path, model: Llama) -> None:
    """Loads the adapters into a model that was built with `quantization_of(path)`."""
    try:
        factors = jax_fmha.from_state_dict(safetensors.flax.load_file(path), nnx.state(model, nnx.LoRAParam))
    except ValueError as error:
        raise ValueError(f"the adapters in {path} are for another model: {error}") from error
    nnx.update(model, factors)
