"""Reads a checkpoint's flat mapping of names to arrays. Each error names the entry."""

import difflib
import json
from collections.abc import Mapping
from typing import Any

import numpy as np


def join(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name


def check_mapping(state_dict: Any) -> None:
    if not isinstance(state_dict, Mapping):
        raise TypeError(
            f"state_dict must be a mapping of names to arrays, but got {type(state_dict).__name__}; read the "
            "file first, as with safetensors.numpy.load_file"
        )


def entry(state_dict: Mapping[str, Any], key: str) -> Any:
    if key not in state_dict:
        nearest = difflib.get_close_matches(key, map(str, state_dict), cutoff=0)
        raise ValueError(
            f"state_dict must have the key {key!r}, but its nearest are {nearest}; check the layer's name, "
            "and that every shard is loaded"
        )
    return state_dict[key]


class Record(dict[str, Any]):
    """A JSON object that a checkpoint holds as uint8, since its formats take only arrays."""

    def __init__(self, state_dict: Mapping[str, Any], key: str) -> None:
        self.key = key
        text = np.asarray(entry(state_dict, key)).tobytes()
        try:
            super().__init__(json.loads(text))
        except (ValueError, TypeError) as error:
            raise ValueError(
                f"{key} must be a JSON object held as uint8, but got {text[:80]!r}; load the file again, and "
                "do not cast its arrays"
            ) from error

    def __missing__(self, field: str) -> Any:
        raise ValueError(
            f"{self.key} must have the field {field!r}, but has only {list(self)}; save or download the file "
            "again"
        )
