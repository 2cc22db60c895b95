"""Programs that use jax_fmha. Run one from the checkout's root: `python -m examples.train_transformer`."""
