"""Gives each call of a redirected function to its replacement or to the original, and says which."""

import functools
import inspect
from collections.abc import Callable
from types import FunctionType
from typing import Any

from jax_fmha._override.report import Call, describe_call
from jax_fmha._override.settings import CURRENT
from jax_fmha._override.target import Target

_signature = functools.cache(inspect.signature)


def _replaced(target: Target, original: FunctionType, call: inspect.BoundArguments) -> Any:
    known = _signature(target.replacement).parameters
    # That includes an argument that a later version of the framework adds.
    for name, x in call.arguments.items():
        if name not in known and x is not call.signature.parameters[name].default:
            raise ValueError(f"fused attention has no counterpart of the argument {name}")
    arguments = {name: x for name, x in call.arguments.items() if name in known}
    return target.replacement(functools.partial(original, **call.arguments), **arguments)


def handler_for(record: Callable[[Call], None], target: Target, original: FunctionType) -> Callable[..., Any]:
    signature = inspect.signature(original)

    def handler(*args: Any, **kwargs: Any) -> Any:
        if CURRENT.value is None:  # The override is another thread's.
            return original(*args, **kwargs)
        result, reason = NotImplemented, None
        try:
            call = signature.bind(*args, **kwargs)
            call.apply_defaults()
            result = _replaced(target, original, call)
        except (TypeError, ValueError) as error:
            reason = str(error)
        is_taken = result is not NotImplemented
        if not is_taken:
            result = original(*args, **kwargs)  # If the call itself is wrong, this says so in its own words.
        if is_taken or reason is not None:
            record(describe_call(target.name, call.arguments, reason))
        return result

    return handler
