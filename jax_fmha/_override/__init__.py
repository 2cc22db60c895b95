"""`override`, which runs the attention of JAX, Flax, Keras and Equinox on our kernels."""
