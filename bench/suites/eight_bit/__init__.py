"""The suites of `precision="8bit"` for quantized weights."""
