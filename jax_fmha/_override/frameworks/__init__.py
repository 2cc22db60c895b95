"""The functions that an override redirects. These modules import no framework."""

from jax_fmha._override.frameworks import equinox, flax, jax_nn, keras

TARGETS = (*jax_nn.TARGETS, *flax.TARGETS, *keras.TARGETS, *equinox.TARGETS)
