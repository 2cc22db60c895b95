"""The Flax layer that is calling an `attention_fn`.

A layer passes neither itself nor its cache index, and nnx keeps no list of the modules that are running. So
the layer is found on Python's call stack.
"""

import dataclasses
import inspect
import itertools
from collections.abc import Iterator
from types import FrameType
from typing import Any

import jax.numpy as jnp
from jax import Array

_LINEN, _NNX = "MultiHeadDotProductAttention.__call__", "MultiHeadAttention.__call__"


def _outwards(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def _module_path(frame: FrameType) -> list[str]:
    return str(frame.f_globals.get("__name__")).split(".")


def _is_transformation(frame: FrameType) -> bool:
    path = _module_path(frame)
    return path[0] == "jax" and path[-1] != "traceback_util"  # Which also wraps linen's `apply`.


@dataclasses.dataclass(frozen=True)
class Caller:
    frame: FrameType
    is_behind_transformation: bool

    def position(self, mask: Any) -> Array | int:
        """That of the layer's one query. `mask` is the one that `attention_fn` got."""
        arguments = self.frame.f_locals
        layer, is_linen = arguments["self"], self.frame.f_code.co_qualname == _LINEN
        if not (layer.decode if is_linen or arguments["decode"] is None else arguments["decode"]):
            return 0
        # JAX would keep this step's index in the trace, and use that trace for the next step.
        if self.is_behind_transformation and mask is not arguments["mask"]:
            raise ValueError(
                "in decode mode attention_fn reads the layer's cache index, which cannot pass through "
                "a jax.jit or jax.checkpoint around attention_fn alone; transform the whole layer instead"
            )
        filled = layer.get_variable("cache", "cache_index") if is_linen else layer.cache_index[...]
        return jnp.maximum(filled - 1, 0)  # The layer has counted this token, except in linen's `init`.

    def owners(self) -> Iterator[Any]:
        """The layer, and each object whose method led to it within the same JAX transformation."""
        for frame in itertools.takewhile(lambda x: not _is_transformation(x), _outwards(self.frame)):
            if frame.f_code.co_varnames[:1] == ("self",):
                yield frame.f_locals.get("self")


def calling_layer() -> Caller | None:
    is_behind_transformation = False
    for frame in _outwards(inspect.currentframe().f_back):  # type: ignore[union-attr]
        if frame.f_code.co_qualname in (_LINEN, _NNX) and _module_path(frame)[0] == "flax":
            return Caller(frame, is_behind_transformation)
        is_behind_transformation |= _is_transformation(frame)
    return None
