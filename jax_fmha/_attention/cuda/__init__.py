"""Attention's custom calls to the CUDA kernels."""
