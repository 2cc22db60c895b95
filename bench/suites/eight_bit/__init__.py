"""The suites of `precision="8bit"`."""
