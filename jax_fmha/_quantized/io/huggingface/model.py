"""Opens a folder: finds its quantization method, and groups its tensors into layers."""

from pathlib import Path
from typing import Any

from jax_fmha._quantized.io.huggingface import awq, bitsandbytes, compressed_tensors, files, floats, gptq
from jax_fmha._quantized.io.huggingface.layer import Layer, Method
from jax_fmha._quantized.io.huggingface.settings import Settings
from jax_fmha._quantized.io.tensor import Reader, Tensor

_METHODS = {
    "gptq": gptq.method,
    "awq": awq.method,
    "compressed-tensors": compressed_tensors.method,
    "fp8": floats.fp8_method,
    "mxfp4": floats.mxfp4_method,
    "bitsandbytes": bitsandbytes.method,
}
_MARKS = (*gptq.MARKS, *compressed_tensors.MARKS, *floats.FP8_MARKS, *bitsandbytes.MARKS)


def _is_marked(tensor: Tensor) -> bool:
    """Whether it is a part of a quantized layer, by any method."""
    is_bytes = tensor.dtype.name == "uint8"
    return tensor.name.endswith(_MARKS) or (is_bytes and tensor.name.endswith(floats.MXFP4_PARTS))


def _holds_codes(tensor: Tensor) -> bool:
    """In a quantized model, such a tensor means nothing without its scales."""
    is_narrow = tensor.dtype.itemsize == 1 and len(tensor.shape) > 1
    return is_narrow and (tensor.name.endswith(".weight") or tensor.dtype.name.startswith("float8"))


def _find_settings(
    path: Path, config: dict[str, Any], tensors: dict[str, Tensor]
) -> tuple[str, Settings] | None:
    """The method's name and its settings, if the model is quantized."""
    quantized = (
        name for name, x in tensors.items() if _is_marked(x) or x.dtype.kind in "iu" or _holds_codes(x)
    )
    top = Settings(path, "", config, next(quantized, "its layers"))
    for parent in (top, top.section("text_config")):
        for key in ("quantization_config", "compression_config"):  # Early compressed-tensors used the second.
            if (settings := parent.section(key)).fields:
                usual = "bitsandbytes" if "load_in_8bit" in settings.fields else None
                return settings.choice("quant_method", list(_METHODS), usual), settings
    if (own_file := path.with_name("quantize_config.json")).exists():
        settings = Settings(own_file, "", files.read_json(own_file), top.tensor)
        return settings.choice("quant_method", list(_METHODS), "gptq"), settings
    return None


def _open_layer(layer: Layer, method: Method) -> Reader:
    errors = []
    for open_scheme in method.schemes:
        try:
            return open_scheme(layer)
        except ValueError as error:
            errors.append(str(error))
    if len(reasons := list(dict.fromkeys(errors))) == 1:
        raise ValueError(reasons[0])
    raise ValueError(
        "\n  ".join([f"{layer.name} fits none of the schemes in {layer.settings.path}:", *reasons])
    )


def _take_layers(tensors: dict[str, Tensor], method: Method, settings: Settings) -> dict[str, Reader]:
    """Removes the quantized layers' parts from `tensors`."""
    names = (name.removesuffix(mark) for name in tensors for mark in method.marks if name.endswith(mark))
    readers = {}
    for name in sorted(set(names)) if method.schemes else []:
        parts = {x: tensors.pop(name + x) for x in (*method.marks, *method.others) if name + x in tensors}
        readers[name + method.entry] = _open_layer(Layer(name, parts, settings), method)
    return readers


def _check_nothing_left(tensors: dict[str, Tensor], layers: dict[str, Reader], name: str, path: Path) -> None:
    for key, tensor in tensors.items():
        # Such as `weight_scale_2`, which would change the values.
        is_unknown_part = key in layers or f"{key.rpartition('.weight')[0]}.weight" in layers
        if _is_marked(tensor) or _holds_codes(tensor) or is_unknown_part:
            raise tensor.error(
                f"({tensor.dtype}) belongs to a quantized layer, but to none that quant_method {name!r} "
                f"describes; load the whole folder, and check that {path} belongs to these weights"
            )


def open_model(path: Path) -> tuple[dict[str, Any], dict[str, Reader]]:
    """The config, and a reader for each entry. `path` is the folder, or one file in it."""
    tensors = files.find_tensors(path)
    config_path = (path if path.is_dir() else path.parent) / "config.json"
    if not config_path.exists():
        raise FileNotFoundError(f"{config_path}: is missing; download it too, beside the weights")
    config = files.read_json(config_path)
    layers: dict[str, Reader] = {}
    if found := _find_settings(config_path, config, tensors):
        name, settings = found
        method = _METHODS[name](settings)
        layers = _take_layers(tensors, method, settings)
        _check_nothing_left(tensors, layers, name, settings.path)
        if method.schemes and not layers and path.is_dir():  # One shard may well have none.
            raise ValueError(
                f"{settings.path}: has quant_method {name!r}, but no tensor is named like "
                f"NAME{method.marks[0]}, only like {list(tensors)[:3]}; check that it is these weights' own"
            )
    elif marked := next(filter(_is_marked, tensors.values()), None):
        raise marked.error(
            f"belongs to a quantized layer, but {config_path} has no quantization_config; download the "
            "config that belongs to these weights"
        )
    return config, dict(sorted((layers | {key: x.load for key, x in tensors.items()}).items()))
