"""Attention's primitives and their derivatives."""
