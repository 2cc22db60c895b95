"""The contenders that take `score_mod` and `mask_mod`."""
