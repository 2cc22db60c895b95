"""Continuous batching: a scheduler on the host, and the steps that it plans for the device."""
