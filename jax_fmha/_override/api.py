"""The public `override`."""

import collections
import contextlib
import dataclasses
import functools
import threading
from typing import Self

from jax_fmha._attention import checks
from jax_fmha._override.dispatch import handler_for
from jax_fmha._override.frameworks import TARGETS
from jax_fmha._override.patches import Patches
from jax_fmha._override.report import Call, OverrideReport
from jax_fmha._override.settings import CURRENT, Settings


class Override(contextlib.ContextDecorator):
    """What [`override`][jax_fmha.override] returns: a context manager and decorator, which can be reused."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._calls: collections.Counter[Call] = collections.Counter()

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as stack:
            stack.enter_context(_PATCHES.applied())
            stack.enter_context(CURRENT(self._settings))
            _THREAD.blocks.append((self, stack.pop_all()))
        return self

    def __exit__(self, *_: object) -> None:
        _THREAD.blocks.pop()[1].close()

    def start(self) -> Self:
        """Turns the override on for the whole program, on every thread, until `stop`.

        Call it before other threads begin to trace. A second call does nothing.

        Returns:
            This override, so that `fused = jax_fmha.override().start()` keeps it for `report` and `stop`.
        """
        with _LOCK:
            if self not in _STARTED:
                stack = contextlib.ExitStack()
                stack.enter_context(_PATCHES.applied())
                _STARTED[self] = stack
                CURRENT.set_global(self._settings)
        return self

    def stop(self) -> None:
        """Undoes `start`, if it was called. Other overrides, and `with` blocks, stay on."""
        with _LOCK:
            if self in _STARTED:
                with _STARTED.pop(self):
                    CURRENT.set_global(next((x._settings for x in reversed(_STARTED)), None))

    def report(self) -> OverrideReport:
        """Lists the attention calls that this override took, and those that it left, with the reason.

        Calls are seen when JAX traces them. So a jitted function is listed once, however often it runs, and
        not at all if an earlier override has traced it for the same arguments.
        """
        with _LOCK:
            calls = [dataclasses.replace(call, count=count) for call, count in self._calls.items()]
        return OverrideReport(
            taken=tuple(call for call in calls if call.reason is None),
            left=tuple(call for call in calls if call.reason is not None),
        )


class _Thread(threading.local):
    def __init__(self) -> None:
        self.blocks: list[tuple[Override, contextlib.ExitStack]] = []


def _record(call: Call) -> None:
    with _LOCK:
        for active in {*_STARTED, *(block for block, _ in _THREAD.blocks)}:
            active._calls[call] += 1


_LOCK, _THREAD = threading.Lock(), _Thread()
_STARTED: dict[Override, contextlib.ExitStack] = {}
_PATCHES = Patches(TARGETS, functools.partial(handler_for, _record))


def override(*, reproducible: bool = False) -> Override:
    """Runs an existing model's attention on our kernels, with no change to the model.

    ```python
    with jax_fmha.override() as fused:  # Or, for the whole program: jax_fmha.override().start()
        loss = train_step(model, batch)
    print(fused.report())
    ```

    | library | what is covered |
    |---|---|
    | JAX | `jax.nn.dot_product_attention`, with any `implementation` but `"cudnn"` on Blackwell |
    | Flax | `dot_product_attention` and the attention layers of linen and nnx |
    | Keras 3 on JAX | `MultiHeadAttention`, `GroupQueryAttention`, `Attention`, `ops.dot_product_attention` |
    | Equinox | `nn.MultiheadAttention` |

    Results agree with the original's to rounding, in its dtypes, and a row that sees no key gives what it
    gave before. Dropout keeps its rate and its key, but drops other weights, and none in a row that sees no
    key. Where the original gives NaN, the result may be a number.

    A call that we cannot take, such as one that asks for the attention weights, runs as before, and `report`
    says why. Without an NVIDIA GPU, calls run as `attention` does there: as plain JAX, in linear memory.

    It does not matter when a model was built or a library imported, and none is imported for you. `jit` keeps
    one trace for calls inside an override and one for calls outside. What was lowered or exported stays as it
    was traced. A `with` block applies to its own thread, and blocks may nest. When the last override ends,
    the libraries are as they were.

    Args:
        reproducible: make gradients equal bit for bit from run to run, as in `attention`.

    Returns:
        An [`Override`][jax_fmha.Override], which does nothing until it is entered or started.
    """
    return Override(Settings(checks.flag("reproducible", reproducible)))
