"""The cases, contenders and race of the `quantized` and `imported` suites."""
