"""Tells when certain modules have been imported, without importing them."""

import dataclasses
import sys
from collections.abc import Callable, Collection, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class _Loader:
    """Takes the place of a module's own loader until the module runs."""

    def __init__(self, spec: ModuleSpec, on_import: Callable[[ModuleType], None]) -> None:
        self._spec, self._on_import = spec, on_import
        self._own: Any = spec.loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._own, name)

    def exec_module(self, module: ModuleType) -> None:
        self._spec.loader = module.__loader__ = self._own
        self._own.exec_module(module)
        self._on_import(module)


@dataclasses.dataclass(frozen=True, eq=False)
class ImportHook:
    """A finder for `sys.meta_path`. It leaves the search to the others."""

    names: Collection[str]
    on_import: Callable[[ModuleType], None]

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self.names or self not in sys.meta_path:
            return None
        # Only the later ones: an earlier finder may be a hook like this, and have called us.
        finders = (x for x in sys.meta_path[sys.meta_path.index(self) + 1 :] if hasattr(x, "find_spec"))
        spec: Any = next(filter(None, (finder.find_spec(name, path, target) for finder in finders)), None)
        if spec is not None:
            spec.loader = _Loader(spec, self.on_import)
        return spec
