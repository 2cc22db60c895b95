"""Finds a folder's safetensors files, and the tensors in them."""

import json
import re
from pathlib import Path, PurePath
from typing import Any

import jax.numpy as jnp

from jax_fmha._quantized.io.tensor import DOWNLOAD_AGAIN, File, Tensor

_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"
_MAX_HEADER_BYTES = 10**8  # The format's own limit.
_DTYPES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    **{f"F{n}": f"float{n}" for n in (16, 32, 64)},
    **{f"{kind[0].upper()}{n}": f"{kind}{n}" for kind in ("int", "uint") for n in (8, 16, 32, 64)},
}


def _json_object(path: Path, text: bytes) -> dict[str, Any]:
    try:
        value = json.loads(text)  # From bytes, it takes a BOM and UTF-16.
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path}: has invalid JSON ({error}); {DOWNLOAD_AGAIN}") from error
    if not isinstance(value, dict):
        raise ValueError(f"{path}: must have a JSON object, but has {text[:40]!r}; {DOWNLOAD_AGAIN}")
    return value


def read_json(path: Path) -> dict[str, Any]:
    File.at(path).check_downloaded()
    return _json_object(path, path.read_bytes())


def _tensor(file: File, name: str, entry: Any, data_start: int) -> Tensor:
    match entry:
        case {"dtype": str(code), "shape": [*shape], "data_offsets": [int(start), int(stop)]} if all(
            isinstance(size, int) and size >= 0 for size in shape
        ):
            if code not in _DTYPES:
                raise file.error(f"{name} has the dtype {code}, which is not supported; get another format")
            tensor = Tensor(file, name, jnp.dtype(_DTYPES[code]), tuple(shape), data_start + start)
            if tensor.nbytes == stop - start:
                return tensor
    raise file.error(f"{name} has a shape and offsets that disagree, {str(entry)[:200]}; {DOWNLOAD_AGAIN}")


def _tensors_of_file(path: Path) -> dict[str, Tensor]:
    """safetensors gives NumPy no FP8 tensor, and tells neither where a tensor is nor which one is cut."""
    import safetensors

    file = File.at(path)
    file.check_downloaded()
    with open(path, "rb") as stream:
        start = 8 + int.from_bytes(stream.read(8), "little")
        if start > (most := min(file.size, _MAX_HEADER_BYTES)):
            raise file.error(f"its header claims {start:,} bytes, but can have {most:,}; {DOWNLOAD_AGAIN}")
        header = _json_object(path, stream.read(start - 8))
    tensors = {name: _tensor(file, name, x, start) for name, x in header.items() if name != "__metadata__"}
    try:
        safetensors.safe_open(path, "numpy")  # It checks the rest, such as tensors that overlap.
    except safetensors.SafetensorError as error:
        raise file.error(f"{error}; {DOWNLOAD_AGAIN}") from error
    return tensors


def _tensors_of_index(index: Path) -> dict[str, Tensor]:
    places = read_json(index).get("weight_map")
    if not isinstance(places, dict) or not places:
        raise ValueError(f"{index}: must have a weight_map from tensors to files; {DOWNLOAD_AGAIN}")
    shards: dict[str, dict[str, Tensor]] = {}
    for name, place in places.items():
        # Only the name counts. A link may lead elsewhere, as those in the hub's cache do.
        if not isinstance(place, str) or PurePath(place).is_absolute() or ".." in PurePath(place).parts:
            raise ValueError(
                f"{index}: {name} must be in a file inside the folder, but is in {place!r}; move the file "
                "into the folder, and correct the index"
            )
        if place not in shards:
            if not (path := index.parent / place).is_file():
                raise FileNotFoundError(
                    f"{path}: this shard is missing, and {index.name} puts {name} in it; download it too"
                )
            shards[place] = _tensors_of_file(path)
        if name not in shards[place]:
            raise ValueError(
                f"{index.parent / place}: {name} is missing, though {index.name} puts it here; download "
                "the index and the shards from one revision"
            )
    return {
        name: tensor
        for place, shard in shards.items()
        for name, tensor in shard.items()
        if places.get(name, place) == place
    }


def _main_file(folder: Path) -> Path:
    """The weights or their index, preferred as transformers does. AutoGPTQ gives them other names."""
    names = sorted(path.name for path in folder.iterdir() if not path.name.startswith("."))
    for pattern in (
        re.escape(_WEIGHTS),
        re.escape(_INDEX),
        r".*\.safetensors\.index\.json",
        r".*\.safetensors",
    ):
        found = [name for name in names if re.fullmatch(pattern, name)]
        if any(re.search(r"-\d+-of-0*([2-9]|[1-9]\d+)\.safetensors$", name) for name in found):
            raise FileNotFoundError(f"{folder}: has the shard {found[0]}, but no {_INDEX}; download it too")
        if len(found) > 1:
            raise ValueError(f"{folder}: has several models' weights, {found[:5]}; give one file's path")
        if found:
            return folder / found[0]
    others = [name for name in names if name.endswith((".gguf", ".bin", ".pt", ".pth"))]
    raise FileNotFoundError(
        f"{folder}: has no {_WEIGHTS} and no {_INDEX}{f', only {others[:5]}' if others else ''}; download "
        "the model's safetensors files, or give the path of a GGUF file itself"
    )


def find_tensors(path: Path) -> dict[str, Tensor]:
    """Those of a folder, or of one file."""
    main = _main_file(path) if path.is_dir() else path
    if not main.exists():
        raise FileNotFoundError(f"{main}: is a link to a file that is missing; download it again")
    return _tensors_of_index(main) if main.suffix == ".json" else _tensors_of_file(main)
