"""Timing, inputs and errors, for `python -m jax_fmha bench` and the project's own benchmarks."""
