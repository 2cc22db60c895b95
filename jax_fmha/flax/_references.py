"""Finds the objects that a function refers to, and copies the function with replacements for them."""

import collections
import contextlib
import copy
import dis
import functools
from collections.abc import Callable, Iterator, Mapping
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import jax
import numpy as np

LIBRARIES = "flax", "jax", "jax_fmha", "numpy"  # Their globals hold nothing of a model's.
_LEAVES = str, int, float, type(None), bytes, type, np.ndarray, np.generic, jax.Array
_IMPLICIT_NAMES = "__call__", "__getitem__", "__getattr__"
Predicate = Callable[[Any], bool]


@functools.lru_cache(1024)
def _global_names(code: CodeType) -> tuple[str, ...]:
    own = tuple(x.argval for x in dis.get_instructions(code) if x.opname == "LOAD_GLOBAL")
    return sum((_global_names(x) for x in code.co_consts if isinstance(x, CodeType)), own)


@functools.lru_cache(1024)
def _names_in(code: CodeType) -> frozenset[str]:
    """The attribute names that `code` may read. String constants count, since `getattr` may get them."""
    own = frozenset([*code.co_names, *(x for x in code.co_consts if isinstance(x, str))])
    return own.union(*(_names_in(x) for x in code.co_consts if isinstance(x, CodeType)))


def _package(scope: Mapping[str, Any]) -> str:
    return str(scope.get("__name__")).partition(".")[0]


def _closure(function: FunctionType) -> dict[str, Any]:
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # The name is not yet bound.
            values[name] = cell.cell_contents
    return values


def _function_parts(function: FunctionType) -> dict[Any, Any]:
    code, scope = function.__code__, function.__globals__
    if _package(scope) == "jax_fmha":  # An `attention_fn` rebinds its own variables.
        return {}
    is_library = _package(scope) in LIBRARIES
    return {
        **{name: scope[name] for name in (() if is_library else _global_names(code)) if name in scope},
        **_closure(function),
        "__defaults__": function.__defaults__,
        "__kwdefaults__": function.__kwdefaults__,
    }


def _is_jitted(x: Any) -> bool:
    return callable(x) and all(hasattr(type(x), name) for name in ("lower", "trace"))


def _parts(x: Any, names: set[str]) -> dict[Any, Any]:
    """What `x` refers to directly, by name. Only attributes in `names` count, unless `x` is a container."""
    if isinstance(x, ModuleType):
        return {}
    if isinstance(x, FunctionType):
        return _function_parts(x)
    if isinstance(x, MethodType):
        return {"__func__": x.__func__, "self": x.__self__}
    if isinstance(x, functools.partial):
        return {"func": x.func, "args": x.args, "keywords": x.keywords}
    if isinstance(x, dict):
        return dict(x)
    if isinstance(x, list | tuple):
        return dict(enumerate(x))
    if _is_jitted(x):
        return {"__wrapped__": x.__wrapped__}
    attributes = getattr(x, "__dict__", {})
    with contextlib.suppress(TypeError):  # An extension type may not expose its state.
        if isinstance(state := object.__getstate__(x), tuple):
            attributes = (state[0] or {}) | state[1]  # With the slots.
    is_container = hasattr(type(x), "__getitem__") or hasattr(type(x), "__getattr__")
    return {name: part for name, part in attributes.items() if is_container or name in names}


def _methods(x: Any, names: set[str]) -> Iterator[Any]:
    """The methods of `x` that are in `names`, or its functions if `x` is a Python module."""
    if isinstance(x, ModuleType):
        scopes = [] if _package(vars(x)) in LIBRARIES else [vars(x)]
    else:
        scopes = [vars(base) for base in type(x).__mro__[:-1]]  # type: ignore[misc]
    for member in (scope[name] for scope in scopes for name in names.intersection(scope)):
        for wrapped in ("fget", "func", "__func__"):  # A property, or a static method.
            member = getattr(member, wrapped, member)
        if callable(member) or isinstance(member, ModuleType):
            yield member


def _names_used(root: Any, is_target: Predicate, is_never_called: Predicate) -> set[str]:
    """The attribute names in all functions reachable from `root`. Each name may reach more functions."""
    names, count = set(_IMPLICIT_NAMES), 0
    while count != (count := len(names)):
        queue, seen = [root], set()
        for x in queue:
            if id(x) not in seen and not is_target(x):
                seen.add(id(x))
                if isinstance(x, FunctionType):
                    names |= _names_in(x.__code__)
                methods = _methods(x, names - {"__call__"} if is_never_called(x) else names)
                queue += [y for y in (*_parts(x, names).values(), *methods) if not _is_leaf(y)]
    return names


def _is_leaf(x: Any) -> bool:
    return isinstance(x, _LEAVES)


class References:
    """What is reachable from `root` by closures, defaults, globals, partials, items and named attributes.

    Attributes:
        found: the objects that satisfy `is_target`, each by its shortest path, such as `("self", "table")`.
    """

    def __init__(self, root: Any, is_target: Predicate, is_never_called: Predicate) -> None:
        self.found: dict[tuple[str, ...], Any] = {}
        self._root, names = root, _names_used(root, is_target, is_never_called)
        self._parts: dict[int, dict[Any, Any]] = {}
        self._parents: dict[int, list[int]] = collections.defaultdict(list)
        queue: list[tuple[tuple[str, ...], Any]] = [((), root)]
        for path, x in queue:
            if id(x) in self._parts:
                continue
            if is_found := is_target(x):
                self.found[path] = x
            self._parts[id(x)] = {} if is_found else _parts(x, names)
            for name, part in self._parts[id(x)].items():
                if not _is_leaf(part):
                    self._parents[id(part)].append(id(x))
                    queue.append(((*path, str(name)), part))

    def replaced(self, replacements: Mapping[int, Any]) -> Any:
        """`root` with the objects of these ids replaced. Only objects on a path to one are copied."""
        affected, pending = set(), list(replacements)
        while pending:
            if (key := pending.pop()) not in affected:
                affected.add(key)
                pending += self._parents[key]
        copies = dict(replacements)

        def copied(x: Any) -> Any:
            if id(x) in affected and id(x) not in copies:
                parts = self._parts[id(x)]
                changed = {name: part for name, part in parts.items() if id(part) in affected}
                if (immutable := _rebuilt(x, parts, copied)) is not None:
                    return immutable
                # Record the copy before filling it, since its parts may form a cycle.
                copies[id(x)], put = _shallow_copy(x)
                for name, part in changed.items():
                    put(name, copied(part))
            return copies.get(id(x), x)

        return copied(self._root)


def _rebuilt(x: Any, parts: dict[Any, Any], copied: Callable[[Any], Any]) -> Any:
    """Rebuilds an immutable object from copies of its parts. Returns None for a mutable one."""
    if isinstance(x, MethodType):
        return MethodType(*map(copied, parts.values()))
    if isinstance(x, functools.partial):
        function, args, keywords = map(copied, parts.values())
        return functools.partial(function, *args, **keywords)
    if isinstance(x, tuple):
        return tuple.__new__(type(x), map(copied, x))
    return copied(parts["__wrapped__"]) if _is_jitted(x) else None  # Its cached trace has the old objects.


def _shallow_copy(x: Any) -> tuple[Any, Callable[[Any, Any], None]]:
    """A shallow copy, and a function that sets one of its parts."""
    if isinstance(x, FunctionType):
        return _copy_function(x)
    new = copy.copy(x)
    if new is x:
        raise TypeError(
            f"score_mod or mask_mod reaches an nnx variable through a {type(x).__name__}, which cannot be "
            "copied; have the function close over the variable itself"
        )
    return new, new.__setitem__ if isinstance(x, dict | list) else functools.partial(object.__setattr__, new)


def _copy_function(old: FunctionType) -> tuple[FunctionType, Callable[[Any, Any], None]]:
    cells = {name: CellType() for name in old.__code__.co_freevars}
    for name, value in _closure(old).items():
        cells[name].cell_contents = value
    new = FunctionType(old.__code__, dict(old.__globals__), None, old.__defaults__, tuple(cells.values()))
    new.__kwdefaults__ = old.__kwdefaults__
    vars(new).update(vars(old))

    def put(name: str, part: Any) -> None:
        if name in cells:
            cells[name].cell_contents = part
        elif name in ("__defaults__", "__kwdefaults__"):
            setattr(new, name, part)
        else:
            new.__globals__[name] = part

    return new, put
