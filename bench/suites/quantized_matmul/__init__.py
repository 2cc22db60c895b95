"""The cases, contenders and race of the `quantized` suite."""
