"""Makes the nnx variables among `make_attention_fn`'s options a part of the layer.

nnx transforms a copy of the model. A function in it is not copied, and would go on reading the variables that
it was made with: they would get no gradient, and their values would be stale.
"""

import contextlib
import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax
import numpy as np
from flax import nnx
from jax import Array

from jax_fmha._mods.trace import traced
from jax_fmha.flax._caller import calling_layer
from jax_fmha.flax._references import References

_MODS = "score_mod", "mask_mod"
_NUMBERS = jax.Array, jax.Ref, np.ndarray, np.generic, int, float
Variables = dict[str, nnx.Variable[Any]]


def _is_variable(x: Any) -> bool:
    return isinstance(x, nnx.Variable)


def _value(x: Any) -> Any:
    return x.get_value() if _is_variable(x) else x


def _variables_in(node: Any) -> list[nnx.Variable[Any]]:
    return [x for _, x in nnx.iter_graph(node, graph=True) if _is_variable(x)]


def _plain(x: nnx.Variable[Any], *value: Any) -> nnx.Variable[Any]:
    """A copy that holds a value, since a kernel cannot read a mutable reference."""
    return x.copy(*value, ref=False, hijax=False)


def _type_of(x: Any) -> Any:
    return jax.ShapeDtypeStruct(np.shape(x), jax.typeof(x).dtype) if isinstance(x, _NUMBERS) else x


def _read_by(role: str, function: Any, known: Collection[Any] = ()) -> Variables:
    """The variables whose values a function uses, apart from the known ones.

    Through `self` it may reach a whole model. Sharing all that would rename every parameter.
    """
    references, known_ids = References(function, nnx.Variable), set(map(id, known))
    candidates = {path: x for path, x in references.found.items() if id(x) not in known_ids}
    if not candidates:
        return {}
    # Only their types, since the arrays may have been donated, or belong to a trace that has ended.
    plain = [_plain(x, jax.tree.map(_type_of, x.get_raw_value())) for x in candidates.values()]
    leaves, structure = jax.tree.flatten(plain)
    paths = [path for path, x in zip(candidates, plain, strict=True) for _ in jax.tree.leaves(x)]
    numbers = [i for i, x in enumerate(leaves) if isinstance(x, jax.ShapeDtypeStruct)]

    def arrays_read(*arrays: Array) -> Any:
        given = dict(enumerate(leaves)) | dict(zip(numbers, arrays, strict=True))
        stand_ins = jax.tree.unflatten(structure, given.values())
        copy = references.replaced(dict(zip(map(id, candidates.values()), stand_ins, strict=True)))
        return traced(
            **dict.fromkeys(_MODS) | {role: copy}, score_dtype=jax.dtypes.canonicalize_dtype(float)
        )[1]

    jaxpr = jax.make_jaxpr(arrays_read)(*(leaves[i] for i in numbers)).jaxpr
    used = {id(x) for atoms in (jaxpr.outvars, *(x.invars for x in jaxpr.eqns)) for x in atoms}
    return {
        paths[i]: candidates[paths[i]] for i, x in zip(numbers, jaxpr.invars, strict=True) if id(x) in used
    }


class _Mod(nnx.Module):
    """A `score_mod` or `mask_mod`, with the variables that it reads as attributes."""

    def __init__(self, function: Callable[..., Array], variables: Variables) -> None:
        for path, variable in variables.items():
            setattr(self, path, variable)

        # As a closure it is opaque to nnx, so `variables` stay the ones that `function` refers to.
        def reading(current: Variables) -> Callable[..., Array]:
            replacements = {id(x): current[path] for path, x in variables.items()}
            return References(function, nnx.Variable).replaced(replacements)

        self._reading, self._paths = reading, tuple(variables)

    def current(self) -> tuple[Callable[..., Array], Variables]:
        """The function as it reads this module's values, and the variables through which it does."""
        variables = {path: _plain(getattr(self, path)) for path in self._paths}
        return self._reading(variables), variables


def held_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """The options that have variables, in a form in which nnx finds them."""
    held = {}
    for name, x in options.items():
        if name in _MODS:
            # It may need an attribute that `__init__` sets later. `check_mods` traces it again.
            with contextlib.suppress(Exception):
                if variables := _read_by(name, x):
                    held[name] = _Mod(x, variables)
        elif any(map(_is_variable, jax.tree.leaves(x, is_leaf=_is_variable))):
            held[name] = x
    return held


def check_mods(options: Mapping[str, Any], held: Collection[Any]) -> None:
    for role in _MODS:
        if paths := _read_by(role, options.get(role), held):
            raise ValueError(
                f"{role} reads the nnx variable {', '.join(paths)}, which would not be trained, since it did "
                f"not when make_attention_fn was called; call make_attention_fn after all that {role} "
                "reads is set, and update a variable in place rather than replace it"
            )


def _check_in_model(variables: Collection[Any]) -> None:
    if (caller := calling_layer()) is None:
        return
    missing = set(map(id, variables))
    for owner in caller.owners():
        if isinstance(owner, nnx.Pytree) and not (missing := missing - set(map(id, _variables_in(owner)))):
            return
    raise ValueError(
        "make_attention_fn was given nnx variables that are not those of the model that is running, so they "
        "would not be trained: nnx does not look inside a function that wraps attention_fn, nor inside a "
        "linen layer. Give the result to an nnx layer itself, or wrap it in an nnx.Module; or call "
        "make_attention_fn in the model's __call__, with values such as `self.sinks[...]`"
    )


class AttentionFn(nnx.Module):
    """An `attention_fn` whose options with variables are its attributes."""

    def __init__(self, make: Callable[..., Callable[..., Array]], held: dict[str, Any]) -> None:
        for name, x in held.items():
            setattr(self, name, nnx.data(x))
        self._make, self._names = make, tuple(sorted(held))

    @property
    def __signature__(self) -> inspect.Signature:
        """linen passes only the keywords that this names."""
        return inspect.signature(self._make(()))

    def __call__(self, *args: Any, **kwargs: Any) -> Array:
        _check_in_model(_variables_in(self))
        options: dict[str, Any] = {}
        readable: list[nnx.Variable[Any]] = []
        for name in self._names:
            if name in _MODS:
                options[name], variables = getattr(self, name).current()
                readable += variables.values()
            else:
                options[name] = jax.tree.map(_value, getattr(self, name), is_leaf=_is_variable)
        return self._make(readable, **options)(*args, **kwargs)
