"""Attention under `vmap`, over Explicit mesh axes, and round a ring of devices."""
