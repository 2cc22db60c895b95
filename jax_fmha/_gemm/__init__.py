"""`gemm`, the dense matmul."""
