"""Sends the calls of a function elsewhere, however its callers refer to it.

Replacing a module's attribute would miss each name that was imported with `from`, and each Flax layer, which
holds its `attention_fn`. What was built meanwhile would also keep the replacement for good. So the function
object stays, and its code is exchanged.
"""

import inspect
from collections.abc import Callable
from types import FunctionType
from typing import Any


def _forward(*args: Any, _jax_fmha_handler: Callable[..., Any], **kwargs: Any) -> Any:
    """This code runs with another module's globals, so it can read none of ours."""
    return _jax_fmha_handler(*args, **kwargs)


def can_redirect(function: object) -> bool:
    """Code fits only a function with as many free variables as it has."""
    return isinstance(function, FunctionType) and function.__closure__ is None


def redirect(
    function: FunctionType, handler_for: Callable[[FunctionType], Callable[..., Any]]
) -> Callable[[], None]:
    """`handler_for` gets a copy that does what the function did. Returns a function that undoes this."""
    code, keywords = function.__code__, function.__kwdefaults__
    original = FunctionType(code, function.__globals__, function.__name__, function.__defaults__)
    original.__kwdefaults__ = keywords

    # In this order, and undone in reverse, so that another thread can call it between any two steps.
    vars(function)["__signature__"] = inspect.signature(function)  # linen reads it to choose its keywords.
    function.__kwdefaults__ = {**(keywords or {}), "_jax_fmha_handler": handler_for(original)}
    function.__code__ = _forward.__code__

    def undo() -> None:
        function.__code__ = code
        function.__kwdefaults__ = keywords
        del vars(function)["__signature__"]

    return undo
