"""`quantized_matmul`, on the kernels and in plain JAX."""
