"""Writes checkpoints of seeded random codes, by each format's definition, with the values that they hold.

A layer is its tensors, by what follows its name, and float64 values `[..., in, out]`.
"""

import json

import gguf
import jax.numpy as jnp
import numpy as np
from safetensors.numpy import save_file

import jax_fmha
from jax_fmha._quantized.weight import MATRIX_FIELDS, arrays_of

E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": False}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM", "zero_point": True}
FP8 = {"quant_method": "fp8", "weight_block_size": [32, 32]}


def compressed(*weights, **others):
    groups = {f"group_{i}": {"targets": ["Linear"], "weights": x} for i, x in enumerate(weights)}
    return {"quant_method": "compressed-tensors", "config_groups": groups, **others}


def named(name, parts):
    return {name + ending: x for ending, x in parts.items()}


def save(path, tensors):
    save_file({name: np.array(x, order="C") for name, x in tensors.items()}, path)


def write_folder(folder, settings, *shards, config=None):
    config = {"model_type": "llama", "quantization_config": settings} if config is None else config
    (folder / "config.json").write_text(json.dumps(config))
    if len(shards) == 1:
        save(folder / "model.safetensors", shards[0])
        return folder
    places = {}
    for i, shard in enumerate(shards):
        save(folder / (file := f"model-{i + 1:05}-of-{len(shards):05}.safetensors"), shard)
        places |= dict.fromkeys(shard, file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}, indent=1))
    return folder


def words(codes, bits, axis=-1):
    """Consecutive codes along an axis as int32, lowest bits first."""
    codes, count = np.moveaxis(codes, axis, -1).astype(np.uint32), 32 // bits
    codes = np.pad(codes, [*[(0, 0)] * (codes.ndim - 1), (0, -codes.shape[-1] % count)])
    packed = np.bitwise_or.reduce([codes[..., i::count] << i * bits for i in range(count)])
    return np.moveaxis(packed.view(np.int32), -1, axis)


def gptq(inputs=64, outputs=24, bits=4, group_size=32, sym=False, desc_act=False, zeros="less one", seed=0):
    rng = np.random.default_rng(seed)
    groups = np.arange(inputs, dtype=np.int32) // (inputs if group_size == -1 else group_size)
    groups = np.random.default_rng(0).permutation(groups) if desc_act else groups
    codes = rng.integers(0, 2**bits, (inputs, outputs))
    scales = rng.uniform(0.001, 0.01, (groups.max() + 1, outputs)).astype(np.float16)
    points = rng.integers(1, 2**bits, scales.shape)
    if zeros != "less one":
        points[:, ::5] = 0
    points = np.full_like(points, 2 ** (bits - 1)) if sym else points
    stored = {
        "plain": words(points, bits),
        "less one": words(points - 1, bits),
        "wrapped": words((points - 1) % 2**bits, bits),
        "not masked": words(points - 1, bits),
        "words less one": words(points, bits) - words(np.ones_like(points), bits),
    }[zeros]
    parts = {".qweight": words(codes, bits, 0), ".qzeros": stored, ".scales": scales, ".g_idx": groups}
    return parts, (codes - points[groups]) * scales[groups].astype(np.float64)


def awq(inputs=64, outputs=24, group_size=32):
    rng = np.random.default_rng(0)
    groups = np.arange(inputs) // group_size
    codes, points = (rng.integers(0, 16, (rows, outputs)) for rows in (inputs, groups.max() + 1))
    scales = rng.uniform(0.001, 0.01, points.shape).astype(np.float16)
    order = np.arange(outputs).reshape(-1, 4, 2).swapaxes(1, 2).ravel()
    parts = {".qweight": words(codes[:, order], 4), ".qzeros": words(points[:, order], 4), ".scales": scales}
    return parts, (codes - points[groups]) * scales[groups].astype(np.float64)


def _tiles(rng, shape, tile):
    """Random scales for tiles of a weight `[..., out, in]`, and the index of each value's tile."""
    rows, columns = (np.arange(size) // (side or size) for size, side in zip(shape[-2:], tile, strict=True))
    scales = rng.uniform(0.001, 0.01, (*shape[:-2], rows[-1] + 1, columns[-1] + 1))
    return scales.astype(jnp.bfloat16), rows[:, None], columns


def integers(shape=(24, 64), bits=4, tile=(1, 32), packed=True, symmetric=True, act_order=False):
    rng, middle = np.random.default_rng(0), 2 ** (bits - 1)
    scales, rows, columns = _tiles(rng, shape, tile)
    codes, points = (rng.integers(-middle, middle, x) for x in (shape, scales.shape))
    parts = {".weight_scale": scales.reshape(-1) if scales.size == 1 else scales}
    if packed:
        parts |= {".weight_packed": words(codes + middle, bits), ".weight_shape": np.array(shape)}
    else:
        parts[".weight"] = codes.astype(np.int8)
    if symmetric:
        points = 0 * points
    else:
        in_words = packed and tile[0] == 1
        parts[".weight_zero_point"] = words(points + middle, bits, -2) if in_words else points.astype(np.int8)
    if act_order:
        parts[".weight_g_idx"] = columns = rng.permutation(columns).astype(np.int32)
    values = (codes - points[..., rows, columns]) * scales[..., rows, columns].astype(np.float64)
    return parts, values.swapaxes(-1, -2)


def fp8(shape=(40, 72), tile=(32, 32), scales_part=".weight_scale_inv", scales_dtype=np.float32):
    rng = np.random.default_rng(0)
    scales, rows, columns = _tiles(rng, shape, tile)
    scales = scales.astype(np.float32).astype(scales_dtype)
    codes = rng.uniform(-448, 448, shape).astype(jnp.float8_e4m3fn)
    parts = {".weight": codes, scales_part: scales.reshape(()) if scales.size == 1 else scales}
    values = codes.astype(np.float64) * scales[..., rows, columns].astype(np.float64)
    return parts | {".input_scale": np.ones(1, np.float32)}, values.swapaxes(-1, -2)


def fp4(shape=(24, 64), group_size=16):
    rng = np.random.default_rng(0)
    codes = rng.integers(0, 16, shape, np.uint8)
    exponents = rng.integers(120, 130, (*shape[:-1], shape[-1] // group_size), np.uint8)
    scales = 2.0 ** (exponents.astype(int) - 127)
    parts = {".weight_packed": codes[..., ::2] | codes[..., 1::2] << 4, ".weight_scale": exponents}
    if group_size == 16:
        parts[".weight_scale"] = (64 * scales).astype(jnp.float8_e4m3fn)
        parts[".weight_global_scale"] = np.array([64], np.float32)
    return parts, (E2M1[codes] * scales.repeat(group_size, -1)).swapaxes(-1, -2)


def nf4(outputs=24, inputs=64, block_size=64, storage=np.uint8):
    rng, size = np.random.default_rng(0), outputs * inputs
    codes = rng.integers(0, 16, size + size % 2, np.uint8)
    table, scales = (rng.uniform(-1, 1, n).astype(np.float32) for n in (16, -(-size // block_size)))
    state = json.dumps({"shape": [outputs, inputs], "blocksize": block_size, "dtype": "float32"})
    parts = {
        ".weight": (codes[::2] << 4 | codes[1::2]).view(storage)[:, None],
        ".weight.absmax": scales,
        ".weight.quant_map": table,
        ".weight.quant_state.bitsandbytes__nf4": np.frombuffer(state.encode(), np.uint8),
    }
    return parts, (table[codes[:size]] * scales.repeat(block_size)[:size]).reshape(outputs, inputs).T


# Where a block has its float16 numbers.
_HALVES = {"Q4_1": (0, 2), "Q5_1": (0, 2), "Q4_K": (0, 2), "Q5_K": (0, 2), "Q6_K": (208,), "MXFP4": ()}


def gguf_blocks(type_name, shape, size=1e-3):
    """Random bytes `[..., out, bytes]`, with float16 numbers of up to that size."""
    rng = np.random.default_rng(0)
    values, block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[type_name]]
    blocks = rng.integers(0, 256, (*shape[:-1], shape[-1] // values, block_bytes), np.uint8)
    for at in _HALVES.get(type_name, (0,)):
        halves = rng.uniform(-size, size, (*blocks.shape[:-1], 1)).astype(np.float16)
        blocks[..., at : at + 2] = halves.view(np.uint8)
    if type_name == "MXFP4":
        blocks[..., 0] = blocks[..., 0] % 8 + 120
    return blocks.reshape(*shape[:-1], -1)


def write_gguf(path, tensors, metadata=lambda writer: None, **options):
    """A tensor is an array, or a type's name and bytes."""
    writer = gguf.GGUFWriter(path, "llama", **options)
    metadata(writer)
    for name, x in tensors.items():
        type_name, x = x if isinstance(x, tuple) else (None, x)
        writer.add_tensor(name, x, raw_dtype=type_name and gguf.GGMLQuantizationType[type_name])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def assert_decodes(weight, values, of_largest=0):
    """To float32's rounding, or to a part of the largest value."""
    got = np.asarray(jax_fmha.dequantize(weight))
    assert (got.shape, got.dtype) == (values.shape, np.float32)
    np.testing.assert_allclose(got, values, rtol=2**-22, atol=of_largest * np.abs(values).max())
    for field, x in arrays_of(weight).items():
        assert field not in MATRIX_FIELDS or not np.asarray(x)[..., weight.shape[-1] :].any()
