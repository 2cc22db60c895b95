"""Importing, saving and loading quantized weights."""
