"""Imported weights decode to bitsandbytes' own values."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file

from jax_fmha import QuantizedWeight, dequantize, from_bitsandbytes, quantize
from jax_fmha._quantized.formats.named import FORMATS
from tests.support.paths import ROOT

pytestmark = pytest.mark.usefixtures("strict_promotion")

DATA = ROOT / "tests/data/bitsandbytes"
STATE = "nf4.weight.quant_state.bitsandbytes__nf4"


def golden(name):
    with np.load(DATA / f"bnb_{name}.npz") as file:
        return dict(file)


def as_uint8(**fields):
    return np.frombuffer(json.dumps(fields).encode(), np.uint8)


@pytest.fixture
def state_dict():
    return load_file(DATA / "bnb_state_dict.safetensors")


@pytest.mark.parametrize(
    "name", ["dyn8_bs64", "dyn8_bs4096", "dyn8_bs64_37x100", "nf4_bs64", "nf4_bs64_nested"]
)
def test_flat_blocks_written_by_bitsandbytes(name):
    g = golden(name)
    w = QuantizedWeight.from_flat_blocks(
        g["codes"], g["scales"], g["table"], shape=g["shape"], block_size=g["blocksize"]
    )
    np.testing.assert_array_equal(dequantize(w), g["dequant"].T, strict=True)


@pytest.mark.parametrize(
    ("outputs", "inputs", "block_size", "entries", "skew", "blocks"),
    [
        (7, 33, 16, 16, 1, 3),  # Bytes straddle rows too, and the last is half used.
        (30, 10, 64, 256, 10, 2),
        (2051, 24, 16, 16, 8, 2),
        (5, 10, 20, 256, 0, 1),
        (3, 50, 2**40, 16, 0, 1),
        (0, 32, 16, 256, 0, 1),
    ],
)
def test_flat_blocks_of_any_size(outputs, inputs, block_size, entries, skew, blocks):
    rng, size = np.random.default_rng(0), outputs * inputs
    codes = rng.integers(entries, size=size + size % 2, dtype=np.uint8)
    scales, table = (rng.normal(size=n).astype(np.float32) for n in (-(-size // block_size), entries))
    packed = codes[:size] if entries == 256 else codes[::2] << 4 | codes[1::2]
    w = QuantizedWeight.from_flat_blocks(
        packed, scales, table, shape=(outputs, inputs), block_size=block_size
    )
    assert (w.layout.skew, len(w.scales)) == (skew, blocks)
    expected = table[codes[:size]] * scales[np.arange(size) // block_size]
    np.testing.assert_array_equal(dequantize(w), expected.reshape(outputs, inputs).T)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"codes": np.zeros(63, np.uint8)}, ValueError, "codes must have 64 bytes .* got 63"),
        ({"codes": np.zeros(64, np.int8)}, TypeError, "codes must be uint8, but got int8"),
        ({"scales": np.ones(3)}, ValueError, "scales must have 2 values .* got 3"),
        ({"table": np.ones(8)}, ValueError, "table must be a table of 256 or 16"),
        ({"shape": (128,)}, ValueError, r"shape must be \(out, in\), but got \(128,\)"),
        ({"block_size": 8}, ValueError, "block_size must be at least 16 .* got 8"),
        ({"shape": (4, 60_000), "block_size": 65_536}, ValueError, r"block_size .* under 2\*\*31"),
    ],
)
def test_bad_flat_blocks(changes, error, message):
    good = {"codes": np.zeros(64, np.uint8), "scales": np.ones(2), "table": np.ones(16)}
    with pytest.raises(error, match=message):
        QuantizedWeight.from_flat_blocks(**good | {"shape": (4, 32), "block_size": 64} | changes)


@pytest.mark.parametrize(("format", "name"), [("dynamic8", "dyn8_bs64"), ("nf4", "nf4_bs64")])
def test_quantize_has_the_same_table_and_no_more_error(format, name):
    g = golden(name)
    w = quantize(g["weight"].T, format)
    np.testing.assert_array_equal(w.table, g["table"])
    np.testing.assert_array_equal(np.asarray(w.scales).T.ravel(), g["scales"])
    ours, theirs = (np.abs(x - g["weight"]) for x in (np.asarray(dequantize(w, "float32")).T, g["dequant"]))
    assert (ours <= theirs).all()


@pytest.mark.parametrize("prefix", ["nf4", "nf4."])
@pytest.mark.parametrize("storage", ["uint8", "bfloat16", "float32"])
@pytest.mark.parametrize("convert", [np.asarray, jnp.asarray])
def test_linear4bit_with_nested_scales(state_dict, prefix, storage, convert):
    state_dict["nf4.weight"] = state_dict["nf4.weight"].ravel().view(jnp.dtype(storage))[:, None]
    w = from_bitsandbytes({key: convert(x) for key, x in state_dict.items()}, prefix)
    assert (w.format, w.dtype) == ("nf4", "float16")
    np.testing.assert_array_equal(dequantize(w, "float32"), golden("nf4_bs64_nested")["dequant"].T)


def test_nested_scales_of_several_blocks(state_dict):
    state_dict[STATE] = as_uint8(blocksize=64, shape=[48, 256], nested_blocksize=128, nested_offset=0.5)
    state_dict["nf4.weight.nested_absmax"] = np.float32([2, 3])
    nested = state_dict["nf4.weight.nested_quant_map"][state_dict["nf4.weight.absmax"]]
    expected = nested * np.float32([2] * 128 + [3] * 64) + np.float32(0.5)
    np.testing.assert_array_equal(np.asarray(from_bitsandbytes(state_dict, "nf4").scales).T.ravel(), expected)


def test_fp4_with_plain_scales_and_an_odd_size():
    state = as_uint8(quant_type="fp4", blocksize=64, dtype="bfloat16", shape=[3, 5])
    w = from_bitsandbytes(
        {
            "weight": np.frombuffer(bytes.fromhex("12345679abcdef00"), np.uint8),
            "weight.absmax": [12.0],
            "weight.quant_map": FORMATS["fp4"].table,
            "weight.quant_state.bitsandbytes__fp4": state,
        }
    )
    assert (w.format, w.dtype) == ("fp4", "bfloat16")
    positive = np.array([1 / 16, 8, 12, 4, 6, 2, 3])
    np.testing.assert_array_equal(dequantize(w), np.r_[positive, -positive, 0].reshape(3, 5).T)


def test_linear8bit(state_dict):
    w = from_bitsandbytes(state_dict, "int8")
    assert (w.format, w.scales.shape) == ("int8", (1, 48))
    # bitsandbytes multiplies by the scale and then by 1/127. One stored factor rounds in another order.
    np.testing.assert_array_max_ulp(np.asarray(dequantize(w)), golden("int8_rowwise")["dequant"].T, maxulp=2)


@pytest.mark.parametrize(
    "key", [key for key in load_file(DATA / "bnb_state_dict.safetensors") if "format" not in key]
)
def test_a_missing_or_short_entry_is_named(state_dict, key):
    prefix, x = key.split(".")[0], state_dict.pop(key)
    with pytest.raises(ValueError, match=key):
        from_bitsandbytes(state_dict, prefix)
    with pytest.raises(ValueError, match=key):
        from_bitsandbytes(state_dict | {key: x.ravel()[:-1]}, prefix)


@pytest.mark.parametrize(
    ("prefix", "changes", "error", "message"),
    [
        ("model.nf4", {}, ValueError, "the key 'model.nf4.weight', but its nearest are .'nf4.weight'"),
        (
            "int8",
            {"int8.weight_format": np.uint8(2)},
            ValueError,
            "int8.weight_format must be 0, for row-major",
        ),
        ("int8", {"int8.weight": np.ones((48, 256), np.float16)}, TypeError, "int8.weight must be int8"),
        ("nf4", {STATE: as_uint8(blocksize=64)}, ValueError, f"{STATE} must have the field 'shape'"),
        (None, {}, TypeError, "prefix must be a str"),
    ],
)
def test_bad_state_dicts(state_dict, prefix, changes, error, message):
    with pytest.raises(error, match=message):
        from_bitsandbytes(state_dict | changes, prefix)


class TorchBfloat16:
    """Like PyTorch's tensor, it converts only by DLPack."""

    dtype = "torch.bfloat16"

    def __init__(self, x):
        self.array = jax.device_put(x.view(jnp.bfloat16), jax.devices("cpu")[0])
        self.__dlpack__, self.__dlpack_device__ = self.array.__dlpack__, self.array.__dlpack_device__

    def __array__(self, *args, **kwargs):
        raise TypeError("Got unsupported ScalarType BFloat16")


def test_codes_in_a_bfloat16_tensor_of_pytorch(state_dict):
    codes = state_dict["nf4.weight"].flatten()
    codes[:4] = 0x81, 0x7F, 0x01, 0x00  # A signalling NaN and a subnormal.
    got, want = (
        from_bitsandbytes(state_dict | {"nf4.weight": x}, "nf4") for x in (TorchBfloat16(codes), codes)
    )
    np.testing.assert_array_equal(got.codes, want.codes)
