"""Folders of safetensors files, as Hugging Face stores a model."""
