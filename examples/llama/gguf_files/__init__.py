"""Models that are stored as GGUF files."""
