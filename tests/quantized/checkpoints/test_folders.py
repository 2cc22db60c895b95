"""Folders as people have them: sharded, linked, edited, and partly downloaded."""

import json
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_fmha
from tests.quantized.checkpoints import writers
from tests.quantized.checkpoints.writers import GPTQ, assert_decodes, named, write_folder

PARTS, VALUES = writers.gptq()
LAYER = named("layer", PARTS)
FIRST, SECOND = (f"model-0000{i}-of-00002.safetensors" for i in (1, 2))
INDEX = "model.safetensors.index.json"


@pytest.fixture
def sharded(tmp_path):
    """The layer is split over both shards."""
    (folder := tmp_path / "model").mkdir()
    first = {"layer.qweight": PARTS[".qweight"], "norm.weight": np.ones(4, np.float32)}
    return write_folder(folder, GPTQ, first, {key: x for key, x in LAYER.items() if key not in first})


def assert_loads(path):
    assert_decodes(jax_fmha.load_checkpoint(path)["layer.weight"], VALUES)


def test_is_a_mapping_that_reads_only_when_asked(sharded):
    checkpoint = jax_fmha.load_checkpoint(sharded)
    assert_decodes(checkpoint["layer.weight"], VALUES)
    (sharded / FIRST).unlink()
    assert (list(checkpoint), len(checkpoint)) == (["layer.weight", "norm.weight"], 2)
    assert "norm.weight" in checkpoint and "layer.qweight" not in checkpoint
    assert checkpoint.get("layer.qweight") is None
    assert "2 entries" in repr(checkpoint)
    with pytest.raises(FileNotFoundError, match=FIRST):
        checkpoint["norm.weight"]


def test_other_tensors_come_as_stored(tmp_path):
    dtypes = (
        "bool",
        "uint8",
        "int32",
        "int64",
        "float16",
        "bfloat16",
        "float64",
        "float8_e4m3fn",
        "float8_e5m2",
    )
    tensors = {dtype: np.arange(6).reshape(2, 3).astype(jnp.dtype(dtype)) for dtype in dtypes}
    tensors |= {"scalar": np.float32(3), "empty": np.ones((0, 3), np.float32), "act.scales": np.ones(2, "f")}
    checkpoint = jax_fmha.load_checkpoint(write_folder(tmp_path, None, tensors))
    assert checkpoint.keys() == tensors.keys()
    for name, x in checkpoint.items():
        np.testing.assert_array_equal(x, tensors[name], strict=True)
        assert isinstance(x, jax.Array) != name.endswith("64")


def test_entries_go_to_the_default_device(sharded):
    with jax.default_device(device := jax.devices("cpu")[1]):
        entries = dict(jax_fmha.load_checkpoint(sharded))
    assert all(x.devices() == {device} for x in jax.tree.leaves(entries))


@pytest.mark.parametrize(
    "config",
    [{"text_config": {"quantization_config": GPTQ}}, {"compression_config": GPTQ, "text_config": None}],
    ids=["text_config", "compression_config"],
)
def test_settings_elsewhere_in_the_config(config, tmp_path):
    assert_loads(write_folder(tmp_path, None, LAYER, config=config))


def test_folder_as_autogptq_writes_it(tmp_path):
    write_folder(tmp_path, None, LAYER)
    (tmp_path / "quantize_config.json").write_text(json.dumps({"bits": 4, "group_size": 32, "sym": False}))
    file = (tmp_path / "model.safetensors").rename(tmp_path / "gptq_model-4bit-32g.safetensors")
    (tmp_path / f"._{file.name}").write_bytes(b"left by macOS")
    assert_loads(tmp_path)
    assert_loads(file)
    (tmp_path / "other.safetensors").symlink_to(file)
    with pytest.raises(ValueError, match=r"several models' weights.*other\.safetensors"):
        jax_fmha.load_checkpoint(tmp_path)


def test_whole_file_is_preferred_to_a_stale_index(sharded):
    (sharded / FIRST).unlink()
    assert_loads(write_folder(sharded, GPTQ, LAYER))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_as_windows_saves_it(encoding, sharded):
    for name in ("config.json", INDEX):
        text = json.dumps(
            json.loads((sharded / name).read_text()) | {"note": "é"}, indent=2, ensure_ascii=False
        )
        (sharded / name).write_text(text, encoding, newline="\r\n")
    assert_loads(sharded)
    assert jax_fmha.load_checkpoint(sharded).config["note"] == "é"


def test_links_as_in_the_hubs_cache(sharded, tmp_path):
    write_folder(whole := tmp_path, GPTQ, LAYER)
    (tmp_path / "blobs").mkdir()
    for i, file in enumerate([*sharded.iterdir(), whole / "model.safetensors"]):
        file.symlink_to(file.rename(tmp_path / "blobs" / str(i)))
    assert_loads(sharded)
    assert_loads(whole / "model.safetensors")


def test_paths_from_home_and_from_the_current_folder(sharded, monkeypatch):
    monkeypatch.setenv("HOME", str(sharded.parent))
    assert_loads("~/model/")
    monkeypatch.chdir(sharded)
    checkpoint = jax_fmha.load_checkpoint(".")
    monkeypatch.chdir(sharded.parent)
    assert_decodes(checkpoint["layer.weight"], VALUES)


def edit(path, old, new):
    data = path.read_bytes()
    assert old in data
    path.write_bytes(data.replace(old, new))


def cut(path, end):
    path.write_bytes(path.read_bytes()[:end])


def overwrite(path, start):
    path.write_bytes(start + path.read_bytes()[len(start) :])


def place(folder, file):
    edit(folder / INDEX, f'"{FIRST}"'.encode(), json.dumps(file).encode())


LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n"
FAULTS = {
    "cut tensor": (
        lambda x: cut(x / SECOND, -1),
        rf"{SECOND}: layer\.scales ends at byte .* download it again",
    ),
    "cut header": (lambda x: cut(x / FIRST, 30), f"{FIRST}: its header claims"),
    "empty file": (lambda x: cut(x / FIRST, 0), f"{FIRST}: its header claims"),
    "huge header": (lambda x: overwrite(x / FIRST, b"\xff" * 8), f"{FIRST}: its header claims"),
    "zeros": (lambda x: overwrite(x / FIRST, bytes(100)), f"{FIRST}: has invalid JSON"),
    "huge shape": (lambda x: edit(x / FIRST, b"[8,24]", b"[9999]"), rf"{FIRST}: layer\.qweight ends at byte"),
    "wrong shape": (
        lambda x: edit(x / FIRST, b"[8,24]", b"[8,12]"),
        r"layer\.qweight has a shape and offsets",
    ),
    "negative shape": (lambda x: edit(x / FIRST, b"[8,24]", b"[8,-2]"), r"layer\.qweight has a shape and"),
    "dtype": (lambda x: edit(x / FIRST, b'"F32"', b'"F4" '), r"norm\.weight has the dtype F4"),
    "extra bytes": (lambda x: (x / FIRST).write_bytes((x / FIRST).read_bytes() * 2), f"{FIRST}: .*damaged"),
    "lfs pointer": (lambda x: (x / FIRST).write_bytes(LFS_POINTER), f"{FIRST}: is only a Git LFS pointer"),
    "cut config": (lambda x: cut(x / "config.json", 20), r"config\.json: has invalid JSON"),
    "list as config": (
        lambda x: (x / "config.json").write_text("[]"),
        r"config\.json: must have a JSON object",
    ),
    "no weight_map": (
        lambda x: edit(x / INDEX, b"weight_map", b"weights"),
        f"{INDEX}: must have a weight_map",
    ),
    "other revision": (lambda x: edit(x / INDEX, b"norm", b"gain"), rf"{FIRST}: gain\.weight is missing"),
    "parent in index": (
        lambda x: place(x, f"../model/{FIRST}"),
        r"qweight must be in a file inside the folder",
    ),
    "root in index": (lambda x: place(x, str(x / FIRST)), r"qweight must be in a file inside the folder"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_damage_is_refused_on_opening(fault, sharded):
    damage, message = FAULTS[fault]
    damage(sharded)
    with pytest.raises(ValueError, match=message):
        jax_fmha.load_checkpoint(sharded)


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ([FIRST], rf"{FIRST}: this shard is missing, and {INDEX} puts layer\.qweight in it"),
        ([INDEX, FIRST], f"has the shard {SECOND}, but no {INDEX}"),
        (["config.json"], r"config\.json: is missing"),
        ([INDEX, FIRST, SECOND], r"has no model\.safetensors .* only \['model\.gguf'\]"),
    ],
    ids=["shard", "index", "config", "weights"],
)
def test_missing_file_is_named(names, message, sharded):
    (sharded / "model.gguf").touch()
    for name in names:
        (sharded / name).unlink()
    with pytest.raises(FileNotFoundError, match=message):
        jax_fmha.load_checkpoint(sharded)


def test_wrong_path(sharded):
    with pytest.raises(FileNotFoundError, match=r"does not exist.*snapshot_download"):
        jax_fmha.load_checkpoint(sharded / "owner/model")
    with pytest.raises(TypeError, match="path must be a str or a path, but got dict"):
        jax_fmha.load_checkpoint({})
    with pytest.raises(ValueError, match=r"config\.json: is not a GGUF file.*give a model's folder"):
        jax_fmha.load_checkpoint(sharded / "config.json")
    with pytest.raises(ValueError, match=r"qweight needs layer\.scales.*load the whole folder"):
        jax_fmha.load_checkpoint(sharded / FIRST)


def test_file_that_changes_after_opening_is_refused(sharded):
    checkpoint = jax_fmha.load_checkpoint(sharded)
    cut(sharded / FIRST, -8)
    with pytest.raises(
        ValueError, match=rf"{FIRST}: layer\.qweight cannot be read, since the file has changed"
    ):
        checkpoint["layer.weight"]


@pytest.mark.slow
def test_importing_the_package_imports_no_reader():
    program = "import sys, jax_fmha; assert not {'gguf', 'safetensors', 'torch'} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", program], check=True)
