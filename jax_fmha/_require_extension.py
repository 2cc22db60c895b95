"""Imported first: without it, Python reports unbuilt source as a circular import."""

import importlib.util
from pathlib import Path

if not importlib.util.find_spec("jax_fmha._extension"):
    raise ImportError(
        f"Python found jax_fmha's unbuilt source in {Path(__file__).parents[1]}, which has no _extension. "
        "If you have installed the package, run your program from another folder. To use it in the checkout, "
        "install it with `pip install -e .`"
    )
