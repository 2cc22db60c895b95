"""A server's steps: prefills beside decodes, 8-bit pools, latent attention and chosen keys."""

import functools
from collections.abc import Iterator, Sequence

from bench.harness.report import GB_A_SECOND, MICROSECONDS, TFLOPS, Line, cell, table, times, title
from bench.harness.results import Row
from bench.harness.suite import Suite
from bench.suites.served.cases import Request, Step, alike, uneven
from bench.suites.served.contenders import Contender, JaxPeer
from bench.suites.served.pools import FP8, INT8
from bench.suites.served.race import ServingCase, race_steps

PAGED, FLAT, CONTIGUOUS, CUDNN = Contender(), Contender(flat=True), Contender(page_size=None), JaxPeer()

_DECODES = alike(63, 1, 4096)
_MIXED = Step((Request(2048, 4096), *_DECODES))
_UNEVEN = Request(1000, 1000), Request(700, 5300), Request(90, 2500), *uneven(45, 1, 8192)
_VARIED_POOLS = Contender(dtype=FP8), Contender(dtype=INT8)
_latent = functools.partial(Step, key_heads=1, head_dim=576, value_dim=512)

_CASES = [
    ServingCase("mixed", _MIXED, (PAGED, FLAT)),
    ServingCase("mixed-fp8", _MIXED, (Contender(dtype=FP8), Contender(flat=True, dtype=FP8))),
    ServingCase("uneven-N28-K4", Step(_UNEVEN, query_heads=28, key_heads=4), (PAGED, FLAT)),
    ServingCase("uneven-N64-K8", Step(_UNEVEN, query_heads=64), (PAGED, FLAT)),
    ServingCase("prefill", Step(alike(1, 8192, 8192)), (CONTIGUOUS, PAGED, CUDNN)),
    ServingCase("chunk", Step(alike(1, 128, 32_768)), (CONTIGUOUS, PAGED, CUDNN)),
    ServingCase(
        "decodes", Step(_DECODES), (PAGED, *_VARIED_POOLS, FLAT, Contender(reproducible=True), CUDNN)
    ),
    *(
        ServingCase(f"latent-N{heads}", _latent(alike(64, 1, 4096), heads), (PAGED, Contender(page_size=64)))
        for heads in (128, 16)
    ),
    ServingCase("latent-uneven-N64", _latent(uneven(64, 2, 16_384), 64), (PAGED, FLAT)),
    ServingCase("top-k", Step(alike(32, 1, 2048), held_keys=32_768), (PAGED, Contender(page_size=1))),
]


def _lines(rows: Sequence[Row]) -> Iterator[Line]:
    for row in rows:
        names = row.params["contenders"]
        for name in names:
            cells = {unit.title: cell(row, name, unit) for unit in (MICROSECONDS, TFLOPS, GB_A_SECOND)}
            speedup = "" if name == names[0] else times(row.speedup(name, over=names[0]))
            yield {"case": row.case, "contender": title(name)}, cells | {"speedup": speedup}


SERVING = Suite(_CASES, race_steps, MICROSECONDS, lambda rows: [table(_lines(rows))])
