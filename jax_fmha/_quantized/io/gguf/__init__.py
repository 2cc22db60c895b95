"""GGUF files, as llama.cpp stores a model."""
