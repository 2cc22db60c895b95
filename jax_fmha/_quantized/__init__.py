"""Quantized weights: their formats and stored form, and `quantized_matmul`."""
