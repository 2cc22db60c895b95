"""Rebinds the nnx variables in `make_attention_fn`'s options to the copy of the model that is running.

nnx transformations run a copy of the model, but do not copy closures. Those would keep reading the original
variables, with stale values and no gradient. So a variable of a module whose `__init__` called
`make_attention_fn` is looked up on each call, by its path in the running copy; the model's state gains no
entry. Any other variable is "loose", and becomes an attribute of the `attention_fn`.
"""

import functools
import inspect
from collections.abc import Callable, Collection
from typing import Any

import jax
from flax import nnx
from jax import Array

from jax_fmha.flax import _owners
from jax_fmha.flax._caller import calling_layer
from jax_fmha.flax._references import References

Options = dict[str, Any]
Variables = dict[str, nnx.Variable[Any]]


def _is_variable(x: Any) -> bool:
    return isinstance(x, nnx.Variable)


def _references(root: Any, is_target: Callable[[Any], bool]) -> References:
    return References(root, is_target, is_never_called=_owners.contains_attention)


def _nodes(module: nnx.Pytree) -> dict[int, tuple[Any, ...]]:
    """The path of each module and variable in it, by id."""
    nodes = nnx.iter_graph(module, graph=True)
    return {id(x): path for path, x in nodes if isinstance(x, nnx.Pytree | nnx.Variable)}


def _child(x: Any, key: Any) -> Any:
    is_item = isinstance(x, dict) or (isinstance(key, int) and not isinstance(x, nnx.Pytree))
    return x[key] if is_item else getattr(x, str(key))


def readable(options: Options) -> Options:
    """Unwraps variables, except inside functions. Mutable refs are copied: a CUDA kernel cannot read one."""
    references = _references(options, _is_variable)
    mutable = (x for x in references.found.values() if x.ref or x.hijax)
    options = references.replaced({id(x): x.copy(ref=False, hijax=False) for x in mutable})
    return {
        name: x
        if callable(x) and not _is_variable(x)
        else jax.tree.map(lambda x: x.get_value() if _is_variable(x) else x, x, is_leaf=_is_variable)
        for name, x in options.items()
    }


class _Binding:
    """Options, and where to find the modules and variables that they refer to. It is opaque to nnx."""

    def __init__(self, options: Options) -> None:
        self._options, builders = options, _owners.being_built()
        self.is_from_constructor = bool(builders)
        self._places: dict[int, tuple[Any, nnx.Pytree, tuple[Any, ...]]] = {}
        paths_in = functools.cache(lambda i: _nodes(builders[i]))

        def is_target(x: Any) -> bool:
            for i, owner in enumerate(builders if isinstance(x, nnx.Pytree | nnx.Variable) else ()):
                if (path := () if x is owner else paths_in(i).get(id(x))) is not None:
                    _owners.mark(owner)
                    self._places[id(x)] = x, owner, path
                    return True
            return _is_variable(x)

        self.loose: Variables = {}  # Variables that belong to no module under construction.
        for path, x in _references(options, is_target).found.items():
            if id(x) not in self._places:
                name = next(key for key in reversed(path) if key.isidentifier())
                self.loose[f"{name}_{len(self.loose)}" if name in self.loose else name] = x

    def current(self, held: Variables) -> Options:
        """`held` has the running copies of the loose variables."""
        new = {id(x): held[name] for name, x in self.loose.items()}
        references = _references(self._options, lambda x: _is_variable(x) or id(x) in self._places)
        copies: dict[int, Any] = {}
        for path, x in references.found.items():
            if id(x) in self._places:
                _, owner, place = self._places[id(x)]
                if id(owner) not in copies:
                    copies[id(owner)] = _owners.running_copy(owner)
                if copies[id(owner)] is not None:
                    new[id(x)] = functools.reduce(_child, place, copies[id(owner)])
                elif any(
                    _is_variable(y) and id(y) in _nodes(owner)
                    for y in _references(self._options, _is_variable).found.values()
                ):
                    raise ValueError(
                        f"{path[0]} reads variables of the {type(owner).__name__} that called "
                        "make_attention_fn, but a part of it is running without it, so they would be stale "
                        f"and not trained. Copy or transform the whole {type(owner).__name__}, and call it "
                        "or keep it in a local variable; or make them attributes of the part"
                    )
            elif id(x) not in new:
                raise ValueError(
                    f"{path[0]} reads the nnx variable {'.'.join(path[1:])}, which would not be trained, "
                    "since it did not when make_attention_fn was called; call make_attention_fn in the "
                    "__init__ of the variable's module, or after the variable is set"
                )
        return readable(references.replaced(new))


def check_wrapper() -> None:
    """Raises if a user's wrapper around our `attention_fn` reads stale variables, which we cannot rebind."""
    if (caller := calling_layer()) is None or not isinstance(layer := caller.layer, nnx.Pytree):
        return
    function = vars(layer)["attention_fn"]
    if isinstance(function, nnx.Pytree) or not _references(function, _is_variable).found:
        return
    reached = _references(function, lambda x: isinstance(x, nnx.Pytree)).found.values()
    layers = [x for x, *_ in _owners.with_ancestors(reached) if vars(x).get("attention_fn") is function]
    if layers and not any(x is layer for x in layers):
        raise ValueError(
            "the layer's attention_fn reads variables of the model that it was made in, but a copy is "
            "running, so they would be stale and not trained. Call make_attention_fn in __init__ with the "
            "variables themselves, or wrap it in an nnx.Module that holds them"
        )


class AttentionFn(nnx.Module):
    """An `attention_fn` whose attributes are the variables that no other module has."""

    def __init__(self, make: Callable[..., Callable[..., Array]], binding: _Binding) -> None:
        for name, x in binding.loose.items():
            setattr(self, name, x)
        self._make, self._bind, self._names = make, lambda: binding, tuple(binding.loose)

    @property
    def __signature__(self) -> inspect.Signature:
        """linen passes only the keywords that this names."""
        return inspect.signature(self._make())

    def __call__(self, *args: Any, **kwargs: Any) -> Array:
        held, binding = {name: getattr(self, name) for name in self._names}, self._bind()
        if binding.is_from_constructor or calling_layer() is not None:
            self._check_in_model(held.values())
        return self._make(**binding.current(held))(*args, **kwargs)

    def _check_in_model(self, variables: Collection[Any]) -> None:
        missing = set(map(id, variables))
        for module in _owners.enclosing():
            if not (missing := missing - _nodes(module).keys()):
                return
        raise ValueError(
            "make_attention_fn was given nnx variables that are not those of the model that is running, so "
            "they would not be trained: nnx does not look inside a function that wraps attention_fn, nor "
            "inside a linen layer. Make them attributes of the module whose __init__ calls "
            "make_attention_fn, before that call; or give the result to an nnx layer itself, or wrap it in "
            "an nnx.Module"
        )


def bound(make: Callable[..., Callable[..., Array]], options: Options) -> Callable[..., Array]:
    """`make(**options)`, rebuilt on each call from the running model's variables."""
    binding = _Binding(options)
    if binding.loose:
        return AttentionFn(make, binding)

    @functools.wraps(make())  # linen passes only the keywords that the signature names.
    def attention_fn(*args: Any, **kwargs: Any) -> Array:
        return make(**binding.current({}))(*args, **kwargs)

    return attention_fn
