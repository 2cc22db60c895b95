"""The commands of `python -m jax_fmha`."""
