"""`python -m jax_fmha bench`."""
