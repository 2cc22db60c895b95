"""The portable path: attention in plain JAX, block by block."""
