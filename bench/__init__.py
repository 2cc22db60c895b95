"""Checks and races jax_fmha against its peers. Run `python -m bench --help` from the checkout's root."""
