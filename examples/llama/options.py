"""The command-line options that choose a model and its format."""

import argparse

import jax

from examples.arguments import positive
from examples.llama.checkpoint import DEFAULT_MODEL, Checkpoint
from examples.llama.layers import Quantization
from examples.llama.model import Llama
from jax_fmha import QuantizedWeight

AS_STORED = "none"
FORMATS = (AS_STORED, "dynamic8", "int8", "uint8", "fp8", "nf4", "fp4", "int4", "uint4", "mxfp4", "nvfp4")


def model_parser(program: str, description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=f"python -m examples.{program}", description=description)
    add = parser.add_argument
    add(
        "--model",
        default=DEFAULT_MODEL,
        help="a folder or .gguf file, here or on the hub (default: %(default)s)",
    )
    add("--tokenizer", metavar="MODEL", help="another model, to take the tokenizer and chat template from")
    add(
        "--dtype",
        choices=("bfloat16", "float16", "float32"),
        default="float32" if jax.default_backend() == "cpu" else "bfloat16",
        help="of the activations, the cache and unquantized weights (default here: %(default)s)",
    )
    add(
        "--block-size",
        type=positive,
        help="inputs that share a scale (default: 64, or the format's standard size)",
    )
    add(
        "--precision",
        choices=("8bit",),
        help="multiply in 8 bits where a Hopper GPU gains by it, as on long prompts",
    )
    return parser


def quantization_for(args: argparse.Namespace, format: str | None, lora_rank: int = 0) -> Quantization:
    return Quantization(
        None if format == AS_STORED else format, args.block_size or "auto", lora_rank, args.precision
    )


def describe(model: Llama, checkpoint: Checkpoint) -> str:
    leaves = jax.tree.leaves(model, is_leaf=lambda x: isinstance(x, QuantizedWeight))
    kinds = (
        f"{x.format} in blocks of {x.layout.block_size}" for x in leaves if isinstance(x, QuantizedWeight)
    )
    formats = ", ".join(dict.fromkeys(kinds)) or "unquantized"
    if checkpoint.method:
        formats = f"the checkpoint's {checkpoint.method} (held as {formats})"
    return (
        f"weights: {model.nbytes / 1e6:,.1f} MB, {formats}, {model.dtype} on {jax.devices()[0].device_kind}"
    )
