"""Finds the Flax layer that is calling an `attention_fn` or a quantized projection.

A layer passes neither itself nor its cache index, and nnx keeps no list of the modules that are running. So
they are found on Python's call stack.
"""

import dataclasses
import inspect
from collections.abc import Sequence
from types import FrameType
from typing import Any

import jax.numpy as jnp
from jax import Array

from jax_fmha.flax._references import LIBRARIES

_LINEN, _NNX = "MultiHeadDotProductAttention.__call__", "MultiHeadAttention.__call__"
_CACHES_TRACES = {"pjit", "ad_checkpoint", "control_flow"}  # `vmap`, `grad` and `shard_map` do not.


def stack() -> list[FrameType]:
    """The call stack's frames, innermost first. Of this package's, only the call of its nnx layer counts."""
    frames, frame = [], inspect.currentframe().f_back  # type: ignore[union-attr]
    while frame is not None:
        if _module_path(frame)[0] != "jax_fmha" or frame.f_code.co_qualname == _NNX:
            frames.append(frame)
        frame = frame.f_back
    return frames


def self_of(frame: FrameType) -> Any:
    """The object whose method is running, if any."""
    code = frame.f_code
    is_method = code.co_argcount and "." in code.co_qualname.rpartition("<locals>.")[2]
    return frame.f_locals.get(code.co_varnames[0]) if is_method else None


def _module_path(frame: FrameType) -> list[str]:
    return str(frame.f_globals.get("__name__")).split(".")


def is_transformation(frame: FrameType) -> bool:
    path = _module_path(frame)
    return path[0] == "jax" and path[-1] != "traceback_util"  # That one also wraps linen's `apply`.


def may_reuse_trace(frames: Sequence[FrameType]) -> bool:
    """Whether a cached trace may stand in for the innermost frame when the outermost runs again.

    JAX caches traces by function object, so a function that these frames define is retraced every time.
    """
    function = None
    for i, frame in enumerate(frames):
        path = _module_path(frame)
        if path[0] not in LIBRARIES:
            function = frame.f_code
        elif path[0] == "jax" and _CACHES_TRACES.intersection(path):
            is_defined_here = function and any(function in x.f_code.co_consts for x in frames[i:])
            if not is_defined_here:
                return True
    return False


@dataclasses.dataclass(frozen=True)
class Caller:
    frames: list[FrameType]  # From the innermost to the layer's `__call__`.

    @property
    def layer(self) -> Any:
        return self_of(self.frames[-1])

    @property
    def is_linen(self) -> bool:
        return self.frames[-1].f_code.co_qualname == _LINEN

    @property
    def decodes(self) -> bool:
        given = self.frames[-1].f_locals.get("decode")
        return bool(self.layer.decode if self.is_linen or given is None else given)

    def cache_position(self) -> Array | None:
        """The cache index of the layer's single query, or None outside decode mode."""
        if not self.decodes:
            return None
        if may_reuse_trace(self.frames):
            raise ValueError(
                "in decode mode attention_fn reads the layer's cache index, but a jax.jit or jax.checkpoint "
                "between the two would keep one step's. Apply it to a lambda that your wrapper makes in each "
                "call, or transform the whole layer instead"
            )
        layer = self.layer
        filled = layer.get_variable("cache", "cache_index") if self.is_linen else layer.cache_index[...]
        return jnp.maximum(filled - 1, 0)  # The layer has counted this token, except in linen's `init`.


def calling_layer() -> Caller | None:
    frames = stack()
    for i, frame in enumerate(frames):
        if frame.f_code.co_qualname in (_LINEN, _NNX) and _module_path(frame)[0] in ("flax", "jax_fmha"):
            return Caller(frames[: i + 1])
    return None
