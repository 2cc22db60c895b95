"""Builds and calls the host stand-in in tests/standin, which runs the warp family's real source on a CPU."""

import fcntl
import math
import os
import shlex
import subprocess
import tempfile
from pathlib import Path

import jax.numpy as jnp
import numpy as np

from jax_fmha import _extension, _runtime
from tests.support.paths import CPP, ROOT

SOURCES = ROOT / "tests/standin"
SANITIZERS = ["-fsanitize=address,alignment,bounds", "-fno-sanitize-recover=all"]
# The sanitizer does not know the fibers' stacks, so it can neither move frames off them nor search them.
SANITIZER_OPTIONS = "detect_stack_use_after_return=0:detect_leaks=0"


def _compiler(kernel_sources):
    flags = ["-std=c++20", "-fno-strict-aliasing", f"-I{SOURCES}", f"-I{kernel_sources}"]
    return [os.environ.get("CXX", "c++"), *flags]


def _build_program(folder):
    def compiled(name, sources, flags):
        # As one file, so that the standard headers are read once.
        text = "".join(f'#include "{source}"\n' for source in sources)
        command = [*_compiler(CPP), *flags, "-xc++", "-c", "-", "-o", folder / name]
        subprocess.run(command, input=text, text=True, check=True)
        return folder / name

    hot = [SOURCES / name for name in ("fibers.cc", "numbers.cc", "products.cc")]
    rest = [
        SOURCES / "main.cc",
        SOURCES / "runtime.cc",
        *CPP.glob("ffi/*_launch.cc"),
        *CPP.glob("plan/*.cc"),
    ]
    objects = [compiled("hot.o", hot, ["-O2"]), compiled("rest.o", rest, [])]
    subprocess.run(
        [*_compiler(CPP), *SANITIZERS, "-rdynamic", *objects, "-ldl", "-o", folder / "standin"], check=True
    )


def _field(value):
    if isinstance(value, str | Path):
        return '"' + str(value).replace("\\", "\\\\").replace('"', '\\"') + '"'
    return str(int(value) if isinstance(value, bool) else value)


def _dtype(x):
    return _extension.DType[x.dtype.name].value


def _pair_shape(x):
    return (math.prod(x.shape[:-3]), *x.shape[-3:]) if x.size else (0, 1, 1, 1)


def _attention_fields(
    query, key, value, bounds, segments, _, mask, bias, slopes, sinks, seeds, *rest, **given
):
    (*batch, queries, query_heads, head_dim), (keys, key_heads, value_dim) = query.shape, value.shape[-3:]
    sizes = math.prod(batch), queries, keys, query_heads, key_heads, head_dim, value_dim
    choices = ("causal", "reproducible", "full_precision", "forced", "window_left", "window_right")
    present = (bounds.size, segments.size, given["softcap"], slopes.size, sinks.size, seeds.size)
    bias_gradient = len(rest) > 4 and rest[-2].size > 0
    pairs = *_pair_shape(mask), *_pair_shape(bias), _dtype(bias), bias_gradient
    values = ("scale", "softcap", "kept_scale", "dropout_threshold", "mask_repeats", "bias_repeats")
    return (
        _dtype(query),
        *sizes,
        *map(given.get, choices),
        *map(bool, present),
        *pairs,
        *map(given.get, values),
    )


def _product_fields(*arrays, bits, block_size, skew, transposed, forced):
    x, _, scales, offsets, table, bias, y, _ = arrays
    sizes = *y.shape[:2], x.shape[-1], y.shape[-1]
    stored = bits, table.size > 0, offsets.size > 0, _dtype(scales), block_size, skew
    shapes = (size for array in arrays[:6] for size in (array.shape if array.size else (0, 0, 0)))
    return _dtype(x), *sizes, *stored, transposed, forced, *shapes, _dtype(bias)


COMMANDS = {
    _runtime.ATTENTION_FORWARD: ("forward", _attention_fields),
    _runtime.ATTENTION_BACKWARD: ("backward", _attention_fields),
    _runtime.QUANTIZED_PRODUCT: ("product", _product_fields),
}


class StandIn:
    """Test processes share `program_folder`; `kernel_folder` keeps the compiled `kernel_sources`."""

    def __init__(self, program_folder, kernel_folder=None, kernel_sources=CPP):
        self.program_folder, self.folder = program_folder, kernel_folder or program_folder
        program_folder.mkdir(exist_ok=True)
        with open(program_folder / "lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not (program_folder / "standin").exists():
                _build_program(program_folder)
            if not (script := self.folder / "compile").exists():
                flags = [
                    *SANITIZERS,
                    "-O1",
                    "-fno-sanitize-address-use-after-scope",
                    "-shared",
                    "-fPIC",
                    "-include",
                    "prelude.h",
                ]
                script.write_text(
                    f'#!/bin/sh\nexec {shlex.join([*_compiler(kernel_sources), *flags])} "$@"\n'
                )
                script.chmod(0o700)

    def call(self, command, arrays, *fields):
        """The arrays' contents after the command."""
        with tempfile.TemporaryDirectory() as folder:
            files = [Path(folder, str(i)) for i in range(len(arrays))]
            for file, array in zip(files, arrays, strict=True):
                file.write_bytes(array.tobytes())
            result = subprocess.run(
                self.program_folder / "standin",
                input=" ".join(map(_field, [command, len(files), *files, *fields])) + "\n",
                cwd=self.folder,
                env=os.environ | {"ASAN_OPTIONS": SANITIZER_OPTIONS},
                capture_output=True,
                text=True,
                timeout=600,
            )
            assert result.returncode == 0, result.stderr
            return [
                np.fromfile(file, x.dtype).reshape(x.shape) for file, x in zip(files, arrays, strict=True)
            ]

    def ffi_call(self, target, results):
        """`jax.ffi.ffi_call` for concrete arrays, on an imagined H100. Results hold NaN at first."""

        def call(*operands, **attributes):
            command, fields_of = COMMANDS[target]
            poison = [
                np.full(r.size * r.dtype.itemsize, 255, np.uint8).view(r.dtype).reshape(r.shape)
                for r in results
            ]
            arrays = [*map(np.asarray, operands), *poison]
            arrays = self.call(command, arrays, "sm_90", *fields_of(*arrays, **attributes))
            return [jnp.asarray(array) for array in arrays[len(operands) :]]

        return call
