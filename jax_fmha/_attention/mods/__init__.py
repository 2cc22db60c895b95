"""`score_mod` and `mask_mod`: from a user's function to programs that plain JAX and the kernels can run."""
