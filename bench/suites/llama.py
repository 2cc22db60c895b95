"""A whole decoding step of a model with Llama-3-8B's shapes."""

from collections.abc import Sequence

from bench.harness.checked_rows import Row, record_rows
from bench.harness.settings import Settings
from bench.harness.table import print_table
from bench.suites.llama_step import CUDNN, DTYPE, StepCase, race
from bench.suites.quantized import FORMATS
from examples.llama.config import Config
from examples.llama.model import HEAD_FORMAT

LLAMA_3_8B = Config(
    vocabulary=128_256,
    width=4096,
    mlp_width=14_336,
    layers=32,
    query_heads=32,
    key_heads=8,
    head_dim=128,
    longest_context=8192,
    rope_theta=500_000,
)
CASES = [StepCase("llama3-8B", LLAMA_3_8B, batch, context=4096) for batch in (1, 16)]


def _print(rows: Sequence[Row]) -> None:
    for row in rows:
        cells = [
            [
                name,
                row.cell(name, lambda entry: f"{entry.seconds * 1e3:.3f}"),
                row.cell(name, lambda entry: f"{entry.bytes_a_second / 1e9:,.0f}"),
                row.cell(name, lambda entry: f"{entry.error:.3f}"),
                row.time_ratio(CUDNN, name),
            ]
            for name in (*row.entries, *row.skipped)
        ]
        print_table([row.case, "step, ms", "GB/s of weights and cache", "error", "speed-up"], cells)
    print(f"\n{CUDNN} is the same model in plain JAX, with {DTYPE} weights and cuDNN's attention")
    print(f"our output projection is {HEAD_FORMAT} in every format")


def run(cases: Sequence[StepCase], settings: Settings) -> bool:
    return record_rows("llama", race(cases, FORMATS, settings), _print, settings)
