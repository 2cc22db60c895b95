"""Marks for some of a test's cases, which are chosen by name.

A name is a part of a case's id, from dash to dash, or several with " and " between them. So
"standin and 64-float16" names the case "standin-causal-64-float16", but not "standin:fma-64-float16"."""

import pytest


def _named(items, names):
    found = set()
    for name in names:
        own = {x for x in items if all(f"-{piece}-" in f"-{x.callspec.id}-" for piece in name.split(" and "))}
        if not own:
            raise ValueError(f"{items[0].originalname} has no case that is named {name!r}")
        found |= own
    return found


def apply_to_cases(items):
    """`items` are all the cases of one test function."""
    if mark := items[0].get_closest_marker("standin_atoms_for"):
        named = _named(items, mark.args)
        items[:] = [item for item in items if item in named or "standin:" not in item.callspec.id]
    others = set(items)
    if mark := items[0].get_closest_marker("slow_except"):
        others -= _named(items, mark.args)
        for item in others:
            item.add_marker(pytest.mark.slow)
    if mark := items[0].get_closest_marker("exhaustive_for"):
        for item in others & _named(items, mark.args):
            item.add_marker(pytest.mark.exhaustive)
    for item in items:
        if item.get_closest_marker("exhaustive"):
            item.add_marker(pytest.mark.slow)


def on_gpu(*names):
    return [pytest.param(name, marks=pytest.mark.gpu) for name in names]


def backends(forced):
    """Parameters for a fixture: plain JAX, then the stand-in and the GPU, each as planned and as `forced`."""
    atoms = [pytest.param(f"standin:{x}", marks=pytest.mark.exhaustive) for x in forced if x != "warp"]
    return ["xla", "standin", *atoms, *on_gpu("cuda", *(f"cuda:{x}" for x in forced))]
