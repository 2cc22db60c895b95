"""Mixes of prefills and decodes, over paged, 8-bit and latent caches, meet the accuracy rule."""

import dataclasses

import pytest

from tests.support.attention.mixes import FP8, INT8, Mix, check, random_mix
from tests.support.backends import UnderJax

pytestmark = pytest.mark.usefixtures("strict_promotion")

STEP = (1, 70), (0, 20), (37, 90), (3, 3), (0, 0), (1, 300)
# Those that are split come late, where the tile list's shared memory no longer has their sizes.
CROWD = *((0, 9), (1, 30), (0, 0), (2, 2)) * 68, (1, 1500), (40, 60), (2, 1100), (1, 5)
EVERY_OPTION = {name: True for name in ("alibi", "sinks", "bias", "mask", "segments", "max_score")}
NAMED = {
    "flat": Mix(STEP, 3, (6, 2), spare_rows=(2, 5), window=50, sinks=True),
    "8bit": Mix(STEP, 8, stored=(FP8, INT8), scales="heads", softcap=2.5),
    "latent": Mix(
        ((2, 130), (1, 9), (4, 40)), 1, (7, 1), 21, "float16", value_dim=13, latent=True, scales="scalar"
    ),
    "options": Mix(STEP, 48, mods="every-index", spare_rows=(1, 1), scales="scalar", **EVERY_OPTION),
    "split": Mix(((1, 9), (2, 2100), (70, 80), (1, 1500)), 256, (4, 1), stored=(INT8, FP8), scales="scalar"),
    "contiguous": Mix(((5, 200), (2, 33)), head_dim=21, form="contiguous", stored=(FP8, FP8), scales="heads"),
}


@pytest.mark.parametrize("name", NAMED)
@pytest.mark.slow_except("flat", "8bit", "xla-latent")
@pytest.mark.exhaustive_for("xla-split", "xla-contiguous")
def test_each_feature(name, backend):
    assert not check(NAMED[name], backend)


@pytest.mark.parametrize(
    "seed", [pytest.param(x, marks=pytest.mark.slow if x < 2 else pytest.mark.exhaustive) for x in range(30)]
)
def test_random_mixes(seed, on_cpu):
    mix = random_mix(seed)
    assert not check(mix, on_cpu), mix


@pytest.mark.parametrize("seed", range(100, 115))
def test_random_mixes_with_a_long_example(seed, family):
    mix = random_mix(seed, most_queries=200, most_keys=6000, head_dims=(64, 128, 128))
    assert not check(mix, family), mix


@pytest.mark.parametrize("reproducible", [False, True])
@pytest.mark.slow
def test_more_examples_than_the_tile_list_has_thread_blocks(reproducible, on_cpu):
    assert not check(Mix(CROWD, 16, (2, 1), 8, reproducible=reproducible), on_cpu)


def latent(heads, *counts, **changes):
    examples = tuple(zip(counts, (3000, 70, 513, 4), strict=False))
    return Mix(examples, 64, (heads, 1), 576, value_dim=512, latent=True, **changes)


def chunk(queries, keys, form, **changes):
    return Mix(((queries, keys),), 16, (8, 2), 128, form=form, **changes)


LARGE = {
    "latent16": latent(16, 1, 1, 1, 1, form="padded"),
    "latent16-flat": latent(16, 4, 0, 1, 3, stored=(FP8, FP8), scales="scalar"),
    "latent128": latent(128, 2, 2, form="padded", dtype="float16"),
    "latent128-flat": latent(128, 1, 4, 3, window=1000, sinks=True, reproducible=True),
    "chunk-full": chunk(128, 4096, "full"),
    "chunk-contiguous": chunk(300, 4500, "contiguous", stored=(FP8, FP8), scales="heads"),
    "chunk-paged": chunk(100, 5001, "padded", max_score=True),
    "chunks-paged": Mix(((257, 4200), (130, 130)), 48, (3, 1), 64, form="padded", sinks=True),
    "step": Mix(((1, 4096), (700, 900), *[(1, 333)] * 12, (0, 64)), 16, (8, 2), 128),
    "crowd": Mix(CROWD, 16, (8, 2), 64),
    "top-k": Mix(((1, 2048),) * 3, 1, (8, 2), 128, form="padded"),
}


@pytest.mark.parametrize("name", LARGE)
def test_a_models_sizes(name, family):
    assert not check(LARGE[name], family)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", LARGE)
def test_a_models_sizes_on_a_cpu(name, on_cpu):
    assert not check(LARGE[name], on_cpu)


@pytest.mark.parametrize("name", ["flat", "8bit", "latent", "options"])
@pytest.mark.gpu
def test_each_feature_on_hopper(name):
    mix = dataclasses.replace(NAMED[name], head_dim=64, value_dim=40 if name == "latent" else None)
    assert not check(mix, UnderJax("cuda:sm90"))


@pytest.mark.slow
def test_float32(on_cpu):
    assert not check(dataclasses.replace(NAMED["flat"], dtype="float32", scales="heads"), on_cpu)
