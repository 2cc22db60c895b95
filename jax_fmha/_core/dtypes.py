"""The accumulator dtype of every operation."""

import numpy as np


def sum_dtype(dtype: np.dtype) -> np.dtype:
    return np.dtype({"int8": np.int32, "float64": np.float64}.get(dtype.name, np.float32))
