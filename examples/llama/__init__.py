"""Llama and Qwen3 language models in Flax nnx, from Hugging Face folders and GGUF files."""
