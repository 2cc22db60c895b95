"""Matmuls of 16-bit activations and quantized weights, against the same matmuls in 16 bits."""

from collections.abc import Iterator, Sequence

from matplotlib.figure import Figure

from bench.harness.plot import draw_bars
from bench.harness.race import Settings
from bench.harness.report import MICROSECONDS, Line, cell, mean, paragraphs, table, times
from bench.harness.results import OURS, Row
from bench.harness.suite import Suite
from bench.suites.quantized_matmul.cases import DTYPES, FORMATS, Matmul, QuantizedCase
from bench.suites.quantized_matmul.contenders import CUBLAS, PEERS, SIXTEEN_BIT, cublas
from bench.suites.quantized_matmul.race import race_matmuls

_MATMULS = [
    Matmul(m, k, n) for k, n in ((4096, 4096), (4096, 14336), (8192, 28672)) for m in (1, 16, 64, 256, 4096)
] + [
    Matmul(m=4, k=5120, n=13824, listed=False),
    Matmul(m=128, k=5120, n=13824, listed=False),
    Matmul(m=32, k=7392, n=8192, listed=False),  # K is no whole number of blocks.
    Matmul(m=8, k=768, n=50257, listed=False),  # N is odd.
]
_MATMULS += [Matmul(m, 4096, n, False, "bfloat16") for n in (4096, 14336) for m in (1, 256)]
for _dtype in DTYPES:
    _MATMULS += [
        Matmul(1, 4096, 1024, False, _dtype),  # N is too small to fill the GPU.
        *(Matmul(m, 4096, n, False, _dtype) for n in (4096, 14336) for m in (512, 1024, 2048)),
        Matmul(512, 4096, 14336, False, _dtype, gradient=True),
    ]

_PREFILL_M = range(256, 2049)


def _measure(cases: Sequence[QuantizedCase], settings: Settings) -> Iterator[Row]:
    return race_matmuls(cases, settings, {CUBLAS: cublas} | settings.chosen(PEERS))


def _size(row: Row) -> str:
    return f"{row.params['k']} x {row.params['n']}"


def _speedups(row: Row) -> dict[str, float]:
    """Each quantized contender's speed over the faster 16-bit matmul's."""
    baselines = [row.entries[name].seconds for name in SIXTEEN_BIT if name in row.entries]
    quantized = {name: entry for name, entry in row.entries.items() if name not in SIXTEEN_BIT}
    return {name: min(baselines) / entry.seconds for name, entry in quantized.items() if baselines}


def _mean_lines(rows: Sequence[Row]) -> Iterator[Line]:
    listed = [row for row in rows if row.params["listed"]]
    names = {name for row in listed for name in _speedups(row)}
    for name in sorted(names, key=lambda name: (not name.startswith(OURS), name)):
        for m in sorted({row.params["m"] for row in listed}):
            weights = [row for row in listed if row.params["m"] == m]
            if ran := [row for row in weights if name in _speedups(row)]:
                text = times(mean(row.speedup(name, CUBLAS) for row in ran))
                if any(all(peer in row.entries for peer in SIXTEEN_BIT) for row in ran):
                    text += f" ({times(mean(_speedups(row)[name] for row in ran))})"
                text += f" (of {len(ran)})" if len(ran) < len(weights) else ""
                yield {"contender": name}, {f"M = {m}": text}


def _one_token_line(row: Row) -> Line:
    cells = {"cuBLAS": cell(row, CUBLAS, MICROSECONDS)}
    for name, entry in row.entries.items():
        if name.startswith(OURS):
            share = entry.figures["bytes"] / entry.seconds / row.params["copy_bytes_a_second"]
            cells[name] = f"{cell(row, name, MICROSECONDS)} ({share:.0%})"
    return {"K x N": _size(row), "dtype": row.params["dtype"]}, cells


def _over_cublas(rows: Sequence[Row], case: str, dtype: str) -> Line:
    """Each format's lowest speed-up in these rows."""
    ratios: dict[str, list[float]] = {}
    for row in rows:
        for name in row.params["formats"]:
            ratios.setdefault(name, []).append(row.speedup(f"{OURS} {name}", CUBLAS) or 0)
    return {"case": case, "dtype": dtype}, {f"`{x}`": times(min(ratios[x]) or None) for x in ratios}


def _dtype_lines(rows: Sequence[Row]) -> Iterator[Line]:
    for dtype in DTYPES:
        own = [row for row in rows if row.params["dtype"] == dtype]
        forward = [row for row in own if not row.params["gradient"]]
        for row in (row for row in forward if row.params["m"] == 1):
            yield _over_cublas([row], f"1 token, {_size(row)}", dtype)
        if prefill := [row for row in forward if row.params["m"] in _PREFILL_M]:
            tokens = f"{_PREFILL_M[0]} to {_PREFILL_M[-1]:,} tokens"
            yield _over_cublas(prefill, f"{tokens}, the lowest of {len(prefill)}", dtype)
        for row in (row for row in own if row.params["gradient"]):
            yield _over_cublas([row], f"the input's gradient, {row.params['m']} tokens, {_size(row)}", dtype)


def _losing_lines(row: Row) -> Iterator[Line]:
    ours = {name: x for name, x in _speedups(row).items() if name.startswith(OURS)}
    if ours and min(ours.values()) < 1:
        temporary = max(row.entries[name].figures["temporary_bytes"] for name in ours)
        cells = {name: times(x) for name, x in ours.items()} | {"temporary MB": f"{temporary / 1e6:.0f}"}
        tokens = f"{row.params['m']}{', gradient' * row.params['gradient']}"
        yield {"M": tokens, "K x N": _size(row), "dtype": row.params["dtype"]}, cells


def _tables(rows: Sequence[Row]) -> list[str]:
    rows = sorted(rows, key=lambda row: (row.params["m"], row.params["k"], row.params["n"]))
    copy = f"A large copy moves {rows[0].params['copy_bytes_a_second'] / 1e9:,.0f} GB/s."
    return [
        table(_mean_lines(rows)),
        table(_dtype_lines(rows)),
        paragraphs(table(_one_token_line(row) for row in rows if row.params["m"] == 1), copy),
        table(line for row in rows for line in _losing_lines(row)),
    ]


def _draw(rows: Sequence[Row]) -> Figure:
    panels: dict[str, dict] = {name: {} for row in rows for name in row.params["formats"]}
    for row in rows:
        for format_name in row.params["formats"]:
            panels[format_name][row.case] = {
                name.split()[0]: (speedup, bool(row.wrong_results(name)))
                for name, speedup in _speedups(row).items()
                if name.split()[1] == format_name
            }
    return draw_bars(panels, "speedup over 16-bit weights")


_CASES = [QuantizedCase(format, matmul) for matmul in _MATMULS for format in FORMATS]
QUANTIZED = Suite(_CASES, _measure, MICROSECONDS, _tables, _draw)
