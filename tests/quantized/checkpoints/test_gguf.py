"""GGUF files against the gguf package, and damaged ones."""

import os
import struct

import gguf
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_fmha
from jax_fmha._quantized.io.gguf.blocks import BLOCK_TYPES
from tests.quantized.checkpoints.writers import assert_decodes, gguf_blocks, write_gguf
from tests.quantized.test_matmul import backend as backend
from tests.support import products

Q8_0 = ("Q8_0", gguf_blocks("Q8_0", (4, 64)))


def loaded_and_decoded(folder, type_name, blocks):
    weight = jax_fmha.load_checkpoint(write_gguf(folder / "a.gguf", {"w": (type_name, blocks)}))["w"]
    values = gguf.dequantize(blocks, gguf.GGMLQuantizationType[type_name]).swapaxes(-1, -2)
    assert_decodes(weight, values, of_largest=2**-9 if type_name.endswith("_K") else 0)
    return weight


@pytest.mark.parametrize("type_name", BLOCK_TYPES)
def test_stack_of_wide_weights_decodes(type_name, tmp_path):
    weight = loaded_and_decoded(tmp_path, type_name, gguf_blocks(type_name, (2, 2050, 512)))
    assert weight.scales.dtype == (np.uint8 if type_name == "MXFP4" else np.float16)


@pytest.mark.parametrize(
    ("type_name", "size", "dtype"),
    [
        *((type_name, 6e4, "float32") for type_name in ("Q4_K", "Q5_K", "Q6_K")),
        *((type_name, 2e-7, "float16") for type_name in ("Q4_K", "Q5_K", "Q5_1")),
    ],
)
def test_scales_that_float16_cannot_hold(type_name, size, dtype, tmp_path):
    assert (
        loaded_and_decoded(tmp_path, type_name, gguf_blocks(type_name, (8, 256), size)).scales.dtype == dtype
    )


@pytest.mark.parametrize("type_name", ["Q4_K", "Q6_K"])
def test_scales_of_either_width_stack_and_concatenate(type_name, tmp_path):
    weights = [loaded_and_decoded(tmp_path, type_name, gguf_blocks(type_name, (8, 256), x)) for x in (1, 6e4)]
    assert [x.scales.dtype for x in weights] == [np.float16, np.float32]
    values = [np.asarray(jax_fmha.dequantize(x)) for x in weights]
    assert_decodes(jax.tree.map(lambda *x: jnp.stack(x), *weights), np.stack(values))
    assert_decodes(jax_fmha.QuantizedWeight.concatenate(weights), np.concatenate(values, 1))


def test_offsets_that_cancel_their_codes_keep_float32(tmp_path):
    halves = np.array([0.011, 0.165], np.float16).view(np.uint8)
    block = np.concatenate([halves, np.full(140, 255, np.uint8)])
    assert loaded_and_decoded(tmp_path, "Q4_K", block[None]).scales.dtype == np.float32


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.slow
@pytest.mark.exhaustive_for("standin and bfloat16")
def test_q5_1_multiplies_within_the_accuracy_rule(dtype, backend, tmp_path):
    problem, backend = backend.fit(products.Product(5, 256, 64, dtype=dtype))
    rng = np.random.default_rng(0)
    blocks = gguf.quantize(rng.normal(0, 0.02, (64, 256)).astype(np.float32), gguf.GGMLQuantizationType.Q5_1)
    x, d_y = (rng.standard_normal((5, n)).astype(problem.dtype) for n in (256, 64))
    assert not products.violations(backend, x, loaded_and_decoded(tmp_path, "Q5_1", blocks), None, d_y)


def test_other_tensors_and_metadata_come_as_stored(tmp_path):
    def metadata(writer):
        writer.add_custom_alignment(256)
        writer.add_bool("flag", True)
        writer.add_float32("float", 0.5)
        writer.add_uint64("large", 2**63)
        writer.add_array("ints", [-1, 2])

    dtypes = "float16", "float32", "float64", "int8", "int16", "int32", "int64"
    tensors = {dtype: np.arange(6, dtype=dtype).reshape(2, 3) for dtype in dtypes}
    brain = tensors["int8"].astype(jnp.bfloat16)
    # Without an ending, as in Ollama's store.
    path = write_gguf(tmp_path / "blob", tensors | {"bfloat16": ("BF16", brain.view(np.uint8))}, metadata)
    checkpoint = jax_fmha.load_checkpoint(path)
    assert list(checkpoint) == [*dtypes, "bfloat16"]
    for name, x in (tensors | {"bfloat16": brain}).items():
        np.testing.assert_array_equal(checkpoint[name], x, strict=True)
    want = {"flag": True, "float": 0.5, "large": 2**63, "ints": [-1, 2]}
    assert repr({key: checkpoint.config[key] for key in want}) == repr(want)


def test_split_file(tmp_path):
    tensors = {name: np.full(3, i, np.float32) for i, name in enumerate("abc")}
    write_gguf(tmp_path / "m.gguf", tensors, split_max_tensors=2)
    first, second = sorted(tmp_path.iterdir())
    for shard in (first, second):
        checkpoint = jax_fmha.load_checkpoint(shard)
        assert {name: x[0] for name, x in checkpoint.items()} == {"a": 0, "b": 1, "c": 2}
        assert checkpoint.config["general.architecture"] == "llama"
    renamed = second.rename(tmp_path / "m.gguf")
    with pytest.raises(FileNotFoundError, match=r"m-00002-of-00002\.gguf: shard 2 of 2 is missing"):
        jax_fmha.load_checkpoint(first)
    with pytest.raises(ValueError, match=r"m\.gguf: is one of 2 shards"):
        jax_fmha.load_checkpoint(renamed)
    second.symlink_to(first)
    with pytest.raises(ValueError, match="a is in an earlier shard too"):
        jax_fmha.load_checkpoint(first)


def test_unsupported_type_is_refused_on_opening(tmp_path):
    path = write_gguf(tmp_path / "a.gguf", {"good": Q8_0, "bad": ("Q3_K", gguf_blocks("Q3_K", (4, 256)))})
    with pytest.raises(
        ValueError, match=r"a\.gguf: bad has the GGUF type Q3_K, which is not supported.*Q4_K_M"
    ):
        jax_fmha.load_checkpoint(path)


def test_type_that_runs_into_the_next_tensor_is_refused(tmp_path):
    path = write_gguf(tmp_path / "a.gguf", {"first": ("Q4_0", gguf_blocks("Q4_0", (4, 64))), "second": Q8_0})
    data = bytearray(path.read_bytes())
    data[data.index(b"first") + 25] = gguf.GGMLQuantizationType.Q8_0
    path.write_bytes(data)
    with pytest.raises(ValueError, match=r"a\.gguf: first has a type and shape that run into second"):
        jax_fmha.load_checkpoint(path)


def test_big_endian_is_refused(tmp_path):
    path = write_gguf(tmp_path / "a.gguf", {"w": np.ones(4, np.float32)}, endianess=gguf.GGUFEndian.BIG)
    with pytest.raises(ValueError, match=r"a\.gguf: is big-endian"):
        jax_fmha.load_checkpoint(path)


@pytest.fixture
def small(tmp_path):
    tensors = {"weight": ("Q8_0", gguf_blocks("Q8_0", (16, 32)))}
    return write_gguf(tmp_path / "a.gguf", tensors, lambda writer: writer.add_array("tokens", ["x", "y"]))


def test_cut_anywhere_is_refused(small):
    with pytest.raises(ValueError, match=r"a\.gguf: weight ends at byte .* download it again"):
        os.truncate(small, small.stat().st_size - 1)
        jax_fmha.load_checkpoint(small)
    for size in range(200, -1, -1):
        os.truncate(small, size)
        with pytest.raises(ValueError, match=r"a\.gguf: "):
            jax_fmha.load_checkpoint(small)


@pytest.mark.parametrize(
    ("after", "skip", "number", "message"),
    [
        (b"GGUF", 0, struct.pack("<I", 1), "must have GGUF version 2 or 3, but has 1"),
        (b"GGUF", 4, struct.pack("<Q", 2**62), "the header claims .* tensors"),
        (b"GGUF", 12, struct.pack("<Q", 2**27), "the header claims .* keys"),
        (b"GGUF", 20, struct.pack("<Q", 2**27), "the name of key 0 needs .* but a header may have"),
        (b"tokens", 0, struct.pack("<I", 77), "the key 'tokens' must hold numbers or strings"),
        (b"tokens", 4, struct.pack("<IQ", 0, 2**26), "the key 'tokens' claims 67,108,864 values"),
        (b"tokens", 8, struct.pack("<Q", 2**64 - 1), "the key 'tokens' claims .* values"),
        (b"weight", 0, struct.pack("<I", 2**25), "the tensor 'weight' claims .* dims"),
        (b"weight", 4, struct.pack("<Q", 48), "weight must be a matrix whose rows are whole Q8_0 blocks"),
        (b"weight", 12, struct.pack("<Q", 2**63), "weight ends at byte"),
        (b"weight", 20, struct.pack("<I", 999), "weight has the GGUF type number 999"),
        (b"weight", 24, struct.pack("<Q", 2**64 - 32), "weight ends at byte"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_header_that_claims_too_much_is_refused(after, skip, number, message, small):
    data = small.read_bytes()
    at = data.index(after) + len(after) + skip
    small.write_bytes(data[:at] + number + data[at + len(number) :])
    os.truncate(small, 2**28)  # Sparse. A large file has room for counts that would take minutes.
    with pytest.raises(ValueError, match=rf"a\.gguf: {message}"):
        jax_fmha.load_checkpoint(small)
