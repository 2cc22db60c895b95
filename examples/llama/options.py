"""The command-line options that choose a model and its format."""

import argparse

import jax

from examples.arguments import positive
from examples.llama.checkpoint import DEFAULT_MODEL
from examples.llama.model import Llama, Quantization

UNQUANTIZED = "none"
FORMATS = (UNQUANTIZED, "dynamic8", "int8", "uint8", "nf4", "fp4", "int4", "uint4")


def model_parser(program: str, description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=f"python -m examples.{program}", description=description)
    add = parser.add_argument
    add("--model", default=DEFAULT_MODEL, help="a folder, or a name on the hub (default: %(default)s)")
    add(
        "--dtype",
        choices=("bfloat16", "float16", "float32"),
        default="float32" if jax.default_backend() == "cpu" else "bfloat16",
        help="of the activations, the cache and unquantized weights (default here: %(default)s)",
    )
    add("--block-size", type=positive, default=64, help="inputs that share a scale (default: %(default)s)")
    return parser


def quantization_for(format: str, block_size: int) -> Quantization | None:
    return None if format == UNQUANTIZED else Quantization(format, block_size)


def describe(model: Llama, quantization: Quantization | None) -> str:
    format = (
        f"{quantization.format} in blocks of {quantization.block_size}" if quantization else "unquantized"
    )
    return f"weights: {model.nbytes / 1e6:,.1f} MB, {format}, {model.dtype} on {jax.devices()[0].device_kind}"
