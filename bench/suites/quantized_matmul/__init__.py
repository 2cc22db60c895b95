"""The race of quantized products, which `bench.suites.quantized` runs."""
