"""Makes an eager call one program.

Run one by one, each reshape would copy its operand, and `jax.debug_nans` and `jax.debug_infs` would see
values that reach no result: NaN in padding, or the residual of a row with no keys.
"""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import jax

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def one_program(*static: str) -> Callable[[Callable[Arguments, Result]], Callable[Arguments, Result]]:
    """`jax.jit` with these static arguments. It leaves no mark on a traced caller, and `jax.disable_jit`
    steps over it as over a primitive."""

    def decorate(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
        jitted = jax.jit(function, static_argnames=static, inline=True)

        @functools.wraps(function)
        def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
            with jax.disable_jit(False):
                return jitted(*args, **kwargs)

        return call

    return decorate
