"""Llama-architecture language models in Flax nnx, from checkpoints in the Hugging Face layout."""
