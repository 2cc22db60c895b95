"""Finds the copy of an nnx module that is running.

nnx transformations run a copy of the model, while a closure stored in it still refers to the original.
"""

import itertools
import uuid
from collections.abc import Iterable, Iterator
from types import FrameType
from typing import Any

from flax import nnx

from jax_fmha.flax._caller import calling_layer, is_transformation, may_reuse_trace, self_of, stack

_MARK = "_jax_fmha_owner"  # A static attribute, so that every copy has it and no state does.
_CONTAINERS = nnx.Pytree, dict, list, tuple


def being_built() -> list[nnx.Pytree]:
    """The modules whose constructors are running, innermost first."""
    found = (self_of(x) for x in stack() if x.f_code.co_name in ("__init__", "__post_init__"))
    return [x for x in found if isinstance(x, nnx.Pytree)]


def mark(module: nnx.Pytree) -> None:
    vars(module).setdefault(_MARK, uuid.uuid4().int)


def _is_copy(x: nnx.Pytree, marked: nnx.Pytree) -> bool:
    return bool(vars(x).get(_MARK) == vars(marked)[_MARK])


def with_ancestors(roots: Iterable[Any]) -> Iterator[tuple[nnx.Pytree, ...]]:
    """`(module, parent, grandparent, ...)` for each module in `roots`. Far faster than `nnx.iter_graph`."""
    queue: list[tuple[Any, tuple[nnx.Pytree, ...]]] = [(x, ()) for x in roots]
    seen = set()
    for x, chain in queue:
        if id(x) not in seen:
            seen.add(id(x))
            if isinstance(x, nnx.Pytree):
                yield (chain := (x, *chain))
                x = vars(x)
            parts = x.values() if isinstance(x, dict) else x
            # Skip a long container, such as a vocabulary, unless its first item is a module.
            if len(parts) < 1000 or isinstance(next(iter(parts)), nnx.Pytree):
                queue += [(part, chain) for part in parts if isinstance(part, _CONTAINERS)]


def contains_attention(x: Any) -> bool:
    """Whether `x` is a module that contains attention, which a `score_mod` or `mask_mod` never calls."""
    modules = with_ancestors([x] if isinstance(x, nnx.Pytree) else [])
    return any(vars(module).keys() & {_MARK, "attention_fn"} for module, *_ in modules)


def _visible_modules(frame: FrameType) -> list[nnx.Pytree]:
    values = [*frame.f_locals.values(), *map(frame.f_globals.get, frame.f_code.co_names)]
    return [x for x in values if isinstance(x, nnx.Pytree)]


def enclosing(*known: nnx.Pytree) -> Iterator[nnx.Pytree]:
    """The modules that are running in this trace, each followed by its ancestors.

    An ancestor is found if it is under one of `known`, or under a local or global of a calling function.
    """
    frames = stack()
    for i, frame in enumerate(frames):
        if not isinstance(running := self_of(frame), nnx.Pytree):
            continue
        if may_reuse_trace(frames[: i + 1]):
            return
        yield running
        for roots in itertools.chain([list(known)], map(_visible_modules, frames[i + 1 :])):
            yield from next((x[1:] for x in with_ancestors(roots) if x[0] is running), ())


def running_copy(marked: nnx.Pytree) -> nnx.Pytree | None:
    found = next((x for x in enclosing(marked) if _is_copy(x, marked)), None)
    if found is None and calling_layer() is None:  # As in `model.attend(query, key, value)`.
        for frame in itertools.takewhile(lambda x: not is_transformation(x), stack()):
            if copies := [x for x, *_ in with_ancestors(_visible_modules(frame)) if _is_copy(x, marked)]:
                return copies[0] if len(copies) == 1 else None
    return found
