"""What an override took, and what it left."""

import dataclasses
import inspect
import traceback
from collections.abc import Mapping
from typing import Any

import jax

_LIBRARIES = {"jax", "jax_fmha", "jaxtyping", "flax", "keras", "equinox", "contextlib", "functools"}


@dataclasses.dataclass(frozen=True)
class Call:
    """The attention calls that one line of a program made with operands of one shape.

    Attributes:
        function: the function or layer that computes attention, such as `"jax.nn.dot_product_attention"`.
        query: the query's dtype and shape, without the axes that `vmap` maps.
        location: the innermost `file:line` outside JAX and the frameworks.
        reason: why the call ran as before, or None if it was taken.
        count: how often it was traced, or run outside `jit`.
    """

    function: str
    query: str
    location: str
    reason: str | None
    count: int = 1

    def __str__(self) -> str:
        times = f", {self.count} times" if self.count > 1 else ""
        reason = "" if self.reason is None else f": {self.reason}"
        return f"{self.function} on {self.query} at {self.location}{times}{reason}"


@dataclasses.dataclass(frozen=True)
class OverrideReport:
    """The attention calls that were traced under an [`override`][jax_fmha.override]. Print it for a summary.

    Each call has the attributes `function`, `query` (its dtype and shape), `location` (`file:line` in your
    program), `count` and `reason`.

    Attributes:
        taken: the calls that went to `jax_fmha.attention`. Their `reason` is None.
        left: the calls that ran as before.
    """

    taken: tuple[Call, ...]
    left: tuple[Call, ...]

    def __str__(self) -> str:
        lines = [f"taken  {call}" for call in self.taken] + [f"left   {call}" for call in self.left]
        return "\n".join(lines) or (
            "No attention was traced. The model computes it with its own code, or already calls jax_fmha, or "
            "jit reused a trace from an earlier override."
        )


def _location() -> str:
    for frame, line in traceback.walk_stack(inspect.currentframe()):
        if str(frame.f_globals.get("__name__")).partition(".")[0] not in _LIBRARIES:
            return f"{frame.f_code.co_filename}:{line}"
    return "an unknown line"


def describe_call(function: str, arguments: Mapping[str, Any], reason: str | None) -> Call:
    """The query is the first array among the arguments."""
    arrays = (x for x in jax.tree.leaves(list(arguments.values())) if hasattr(x, "shape"))
    query = next((f"{x.dtype}{list(x.shape)}" for x in arrays), "no array")
    return Call(function, query, _location(), reason)
