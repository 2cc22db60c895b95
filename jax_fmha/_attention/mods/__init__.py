"""Compiles `score_mod` and `mask_mod`: function -> jaxpr -> `Program` -> plain JAX, or the kernels' code."""
