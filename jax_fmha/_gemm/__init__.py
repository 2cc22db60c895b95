"""The dense product, on the tiles and main loops of the quantized one."""
