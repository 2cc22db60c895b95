"""Compiles an eager call as one XLA program.

Run op by op, each reshape would copy its operand, and `jax.debug_nans` and `jax.debug_infs` would see
values that reach no result: NaN in padding, or the LSE of a fully masked row.
"""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import jax

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def one_program(*static: str) -> Callable[[Callable[Arguments, Result]], Callable[Arguments, Result]]:
    """`jax.jit` with these static arguments. It is inlined into a traced caller's jaxpr, and stays compiled
    under `jax.disable_jit`, like a primitive."""

    def decorate(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
        jitted = jax.jit(function, static_argnames=static, inline=True)

        @functools.wraps(function)
        def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
            with jax.disable_jit(False):
                return jitted(*args, **kwargs)

        return call

    return decorate
