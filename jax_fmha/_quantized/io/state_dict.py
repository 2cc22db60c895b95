"""Pytrees with quantized weights as flat mappings of arrays, which safetensors and Orbax both store."""

import abc
import dataclasses
import json
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_fmha._quantized import checks
from jax_fmha._quantized.formats.named import format_of
from jax_fmha._quantized.io.entries import Record, check_mapping, entry, join
from jax_fmha._quantized.layout import Layout
from jax_fmha._quantized.weight import ARRAY_FIELDS, QuantizedWeight, arrays_of, make_weight

# Raise it when the stored arrays or their description change meaning, and keep reading the older ones.
FORMAT_VERSION = 2
_DESCRIPTION = "jax_fmha_quantization"
# Flax's variables hold their array in `.value`, which is left out of the names.
_BOX = jax.tree_util.GetAttrKey("value")
RESTORER = "jax_fmha_restorer"


class Restorer(abc.ABC):
    """For a variable that may have been saved in another form. It holds one as its attribute `RESTORER`."""

    @abc.abstractmethod
    def as_saved(self, box: Any, name: str, saved: Mapping[str, Any]) -> Any:
        """What takes the place of the variable `box` in `like`, given all the saved leaves by name."""


def _is_weight(x: Any) -> bool:
    return isinstance(x, QuantizedWeight)


def _is_key(x: Any) -> bool:
    return hasattr(x, "dtype") and jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)


def _whole(x: Any) -> Any:
    """A JAX array, unless that would narrow a 64-bit NumPy one."""
    is_wide = isinstance(x, np.ndarray | np.generic) and jax.dtypes.canonicalize_dtype(x.dtype) != x.dtype
    return np.asarray(x) if is_wide else jnp.asarray(x)


def _name(path: jax.tree_util.KeyPath) -> str:
    return jax.tree_util.keystr(path[:-1] if path[-1:] == (_BOX,) else path, simple=True, separator=".")


def _named_leaves(tree: Any) -> dict[str, Any]:
    leaves = {}
    for path, leaf in jax.tree.leaves_with_path(tree, is_leaf=_is_weight):
        if (name := _name(path)) in leaves:
            raise ValueError(
                f"the tree's paths must give distinct names, but two give {name!r}; rename a key that has a "
                "dot in it"
            )
        leaves[name] = leaf
    return leaves


def _least_version(weight: QuantizedWeight) -> int:
    """So that earlier releases open all that they can."""
    has_floats = format_of(weight.format, weight.layout.bits).floats is not None
    return 2 if has_floats or arrays_of(weight).keys() - ARRAY_FIELDS[:4] else 1


def _weight_entries(name: str, weight: QuantizedWeight) -> dict[str, Array]:
    weight.check()
    arrays = arrays_of(weight)
    description = {
        "version": _least_version(weight),
        "format": weight.format,
        "dtype": np.dtype(weight.dtype).name,
        "arrays": list(arrays),
        **dataclasses.asdict(weight.layout),
    }
    arrays[_DESCRIPTION] = np.frombuffer(json.dumps(description).encode(), np.uint8)
    return {join(name, field): jnp.asarray(x) for field, x in arrays.items()}


def to_state_dict(tree: Any) -> dict[str, Array]:
    """Flattens a pytree with quantized weights into plain arrays, which safetensors or Orbax can save.

    Args:
        tree: a `QuantizedWeight`, or any pytree of them and of arrays. For an nnx model, `nnx.state(model)`.

    Returns:
        Each array by its path, joined with dots. Each quantized weight also has an entry that describes it.

    Raises:
        ValueError: if two paths give the same name.
    """
    state_dict = {}
    for name, leaf in _named_leaves(tree).items():
        if _is_weight(leaf):
            state_dict.update(_weight_entries(name, leaf))
        else:
            state_dict[name] = jax.random.key_data(leaf) if _is_key(leaf) else _whole(leaf)
    return state_dict


def _read_weight(state_dict: Mapping[str, Any], name: str) -> QuantizedWeight:
    description = Record(state_dict, join(name, _DESCRIPTION))
    if checks.integer(f"version in {description.key}", description["version"], least=1) > FORMAT_VERSION:
        raise ValueError(
            f"{description.key} has format version {description['version']}, but this release of jax_fmha "
            f"reads versions up to {FORMAT_VERSION}; upgrade jax_fmha"
        )
    fields = (field for field in ARRAY_FIELDS if field in description["arrays"])
    arrays = {field: jnp.asarray(entry(state_dict, join(name, field))) for field in fields}
    sizes = {field.name: description[field.name] for field in dataclasses.fields(Layout)}
    format, dtype = description["format"], checks.float_dtype("dtype", description["dtype"])
    weight = make_weight(Layout(**sizes), format, dtype, **arrays)
    weight.check(name or "weight")
    return weight


def _read_leaves(state_dict: Mapping[str, Any]) -> dict[str, Any]:
    names = [name for name, _, last in (key.rpartition(".") for key in state_dict) if last == _DESCRIPTION]
    weights = {name: _read_weight(state_dict, name) for name in names}
    parts = {join(name, field) for name in names for field in (*ARRAY_FIELDS, _DESCRIPTION)}
    return weights | {key: _whole(state_dict[key]) for key in state_dict if key not in parts}


def _as_saved(like: Any, saved: Mapping[str, Any]) -> Any:
    def has_restorer(x: Any) -> bool:
        return isinstance(getattr(x, RESTORER, None), Restorer)

    def as_saved(path: jax.tree_util.KeyPath, x: Any) -> Any:
        return getattr(x, RESTORER).as_saved(x, _name(path), saved) if has_restorer(x) else x

    return jax.tree.map_with_path(as_saved, like, is_leaf=has_restorer)


def _in_place_of(name: str, saved: Any, like: Any) -> Any:
    if _is_weight(saved) != _is_weight(like):
        kinds = ("an array", "a QuantizedWeight")
        raise TypeError(
            f"{name} must be {kinds[_is_weight(like)]}, but state_dict has {kinds[_is_weight(saved)]}; "
            "quantize in like just what was quantized when it was saved, as with quantize_model's filter"
        )
    if _is_key(like):
        saved = jax.random.wrap_key_data(saved, dtype=like.dtype)
    if saved.shape != np.shape(like):
        raise ValueError(
            f"{name or 'weight'} must have shape {np.shape(like)}, but state_dict has {saved.shape}; build "
            "like with the sizes of the model that was saved"
        )
    return saved


def from_state_dict(state_dict: Mapping[str, Any], like: Any = None) -> Any:
    """Restores what `to_state_dict` flattened.

    Args:
        state_dict: what `to_state_dict` gave, as safetensors or Orbax reads it back.
        like: a pytree with the structure and shapes to restore; it may be abstract. Formats and dtypes come
            from `state_dict`. A quantized `LinearGeneral` or `Einsum` that was saved in floats is restored in
            floats.

    Returns:
        A pytree with the structure of `like`. Without `like`, the weight if only one was saved bare, and
            otherwise a flat dict by name.

    Raises:
        TypeError: if an entry is quantized in only one of `state_dict` and `like`.
        ValueError: for a newer format version, a wrong shape, or an entry that is missing or left over.
    """
    check_mapping(state_dict)
    saved = _read_leaves(state_dict)
    if like is None:
        return saved.get("", saved)
    like = _as_saved(like, saved)
    wanted = _named_leaves(like)
    leaves = [_in_place_of(name, entry(saved, name), leaf) for name, leaf in wanted.items()]
    if extra := sorted(saved.keys() - wanted.keys()):
        raise ValueError(
            f"like must have a place for all of state_dict, but has none for {extra}; build like as the "
            "saved model was, or remove those entries"
        )
    return jax.tree.unflatten(jax.tree.structure(like, is_leaf=_is_weight), leaves)
