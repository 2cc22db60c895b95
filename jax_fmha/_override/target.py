"""How a framework's function and its replacement are described."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax

from jax_fmha._override.settings import CURRENT

Original = functools.partial[Any]  # The framework's function, with all of a call's arguments.


@dataclasses.dataclass(frozen=True)
class Target:
    """The replacement takes an `Original`, and then those of the function's arguments that it knows, by name.

    To leave a call to the original it raises TypeError or ValueError with the reason, as `attention` does. It
    returns NotImplemented for a call that is not its business, such as one that goes on to another target.
    """

    name: str  # As users know it.
    module: str
    path: str
    replacement: Callable[..., Any]

    @property
    def package(self) -> str:
        return self.module.partition(".")[0]


def result_of(original: Original, **changes: Any) -> Any:
    """The shapes and dtypes that it would return. It raises for a call that the framework refuses, so that no
    program comes to work only under an override."""
    with CURRENT(None):
        return jax.eval_shape(lambda: original(**changes))
