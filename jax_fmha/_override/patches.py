"""Keeps the frameworks' functions redirected for as long as any override is active, on any thread."""

import contextlib
import functools
import inspect
import sys
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from types import FunctionType, ModuleType
from typing import Any

from jax_fmha._override.import_hook import ImportHook
from jax_fmha._override.redirect import can_redirect, redirect
from jax_fmha._override.target import Target


def _function_of(target: Target, module: Any) -> Any:
    """None unless it is the framework's own: we do not know what a program has put in its place."""
    found = functools.reduce(lambda x, name: getattr(x, name, None), target.path.split("."), module)
    function: Any = inspect.unwrap(found) if callable(found) else None
    if not can_redirect(function) or function.__qualname__ != target.path:
        return None
    return function if function.__module__.partition(".")[0] == target.package else None


class Patches:
    def __init__(
        self, targets: Sequence[Target], handler_for: Callable[[Target, FunctionType], Callable[..., Any]]
    ) -> None:
        self._targets, self._handler_for = targets, handler_for
        self._hook = ImportHook({target.module for target in targets}, self._patch)
        self._lock, self._users = threading.RLock(), 0
        self._undo: dict[FunctionType, Callable[[], None]] = {}

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        try:
            self._apply()
            yield
        finally:
            self._release()

    def _apply(self) -> None:
        with self._lock:
            self._users += 1
            if self._users == 1:
                sys.meta_path = [self._hook, *sys.meta_path]  # A new list: another thread may be reading it.
                for module in filter(None, map(sys.modules.get, self._hook.names)):
                    self._patch(module)

    def _release(self) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                while self._undo:
                    self._undo.popitem()[1]()
                sys.meta_path = [finder for finder in sys.meta_path if finder is not self._hook]

    def _patch(self, module: ModuleType) -> None:
        with self._lock:
            # An import on another thread can outlast the last override.
            for target in (x for x in self._targets if self._users and x.module == module.__name__):
                if (function := _function_of(target, module)) is None:
                    warnings.warn(
                        f"jax_fmha.override leaves {target.name} as it is, because {target.module}."
                        f"{target.path} is missing or has been replaced. If the program replaces it, remove "
                        f"that. Otherwise upgrade jax_fmha, which does not know this {target.package}",
                        stacklevel=1,
                    )
                elif function not in self._undo:
                    self._undo[function] = redirect(function, functools.partial(self._handler_for, target))
