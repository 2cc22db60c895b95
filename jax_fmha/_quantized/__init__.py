"""Quantized weights: their formats and stored form, and the product with them."""
