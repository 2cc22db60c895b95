"""Attention of one or a few queries over a long cache."""

from collections.abc import Sequence

from bench.harness.checked_rows import Row, record_rows
from bench.harness.settings import Settings
from bench.harness.table import print_table
from bench.suites.attention.contenders import OURS
from bench.suites.decode_attention import EIGHTH, OUR_CONTENDERS, PAGE_SIZE, PAGED, PEERS, DecodeCase, race

CASES = [
    DecodeCase(batch=32, queries=1, size=4096),
    DecodeCase(batch=1, queries=1, size=32_768),
    DecodeCase(batch=4, queries=8, size=16_384),
]


def _print(rows: Sequence[Row]) -> None:
    names = [*OUR_CONTENDERS, *PEERS]
    cells = [
        [
            row.case,
            *(row.cell(name, lambda entry: f"{entry.bytes_a_second / 1e9:,.0f}") for name in names),
            *(row.time_ratio(name, OURS) for name in (row.fastest_peer, PAGED, EIGHTH)),
        ]
        for row in rows
    ]
    print_table(["GB/s of filled keys and values", *names, "speed-up", "paged time", "1/8 full time"], cells)
    print("\nspeed-up is over the fastest peer; the peers run with no mask")
    print(f"times are over that of our full, contiguous cache; pages hold {PAGE_SIZE} keys and are shuffled")


def run(cases: Sequence[DecodeCase], settings: Settings) -> bool:
    return record_rows("decode", race(cases, settings), _print, settings)
