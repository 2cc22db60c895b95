"""The races of decoding: attention over a cache, and the whole step of a model."""
