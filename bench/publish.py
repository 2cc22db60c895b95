"""Keeps the given results in bench/results/, and writes the docs' tables and plots from all that are kept.

A block of the docs lies between the lines `<!-- bench: SUITE -->` and `<!-- /bench -->`. A suite with no
kept result keeps its blocks and its plot as they are.
"""

import argparse
import collections
import re
from collections.abc import Sequence
from pathlib import Path

from bench.harness.plot import digest, save_plot
from bench.harness.report import paragraphs, title
from bench.harness.results import Result
from bench.suites import SUITES, load_suite

ROOT = Path(__file__).parents[1]
RESULTS, PAGE = ROOT / "bench/results", ROOT / "docs/reference/performance.md"

_FEWEST_ROUNDS = 3
_CITED_PACKAGES = re.compile(r"jax$|torch|flash.attn|tokamax|bitsandbytes|nvidia")


def read_result(path: Path) -> Result:
    """Raises ValueError unless the result is fit for the docs."""
    try:
        result = Result.load(path)
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise ValueError(f"{path} is not a result of `python -m bench`: {error!r}") from error
    faults = {
        f"there is no suite {result.suite!r}": result.suite not in SUITES,
        "it was not measured on a GPU": result.environment["platform"] != "gpu",
        "it names no commit; outside a git checkout, run with --commit": not result.commit,
        "it lacks cases or passes; run to the end, without --cases and --passes": not result.complete,
        f"it needs --rounds {_FEWEST_ROUNDS} or more": result.rounds < _FEWEST_ROUNDS,
        "jax_fmha gave a wrong result, or none": not all(row.passed for row in result.rows),
    }
    if any(faults.values()):
        raise ValueError(f"{path} cannot be published: {'. Also, '.join(filter(faults.get, faults))}")
    return result


def _caption(result: Result) -> str:
    packages = result.environment["packages"]
    versions = ", ".join(f"{name} {x}" for name, x in packages.items() if _CITED_PACKAGES.match(name))
    peers = ", ".join(sorted({title(name.split()[0]) for row in result.rows for name in row.peers}))
    wrong = collections.Counter(name for row in result.rows for name in row.peers if row.wrong_results(name))
    return paragraphs(
        *(
            f"† {title(name)} was wrong in {n} of its runs. Its time counts all the same."
            for name, n in wrong.items()
        ),
        f"Measured at commit {result.commit} on an {result.environment['device']}, in {result.rounds} rounds"
        f"{f' against {peers}' if peers else ''}, with {versions}.",
    )


def _with_tables(text: str, result: Result) -> str:
    blocks = load_suite(result.suite).tables(result.rows)
    blocks[-1] = paragraphs(blocks[-1], _caption(result))
    start, end = f"<!-- bench: {result.suite} -->", "<!-- /bench -->"
    first, *rest = re.split(f"{start}.*?{end}", text, flags=re.DOTALL)
    if len(rest) != len(blocks):
        raise ValueError(f"the page needs {len(blocks)} blocks from {start} to {end}, but has {len(rest)}")
    return first + "".join(paragraphs(start, x, end) + after for x, after in zip(blocks, rest, strict=True))


def update_docs(results: Path, page: Path, *, write: bool) -> list[Path]:
    """Returns the files that did not agree with the results."""
    text, stale = page.read_text(), []
    for result in map(read_result, sorted(results.glob("*.json"))):
        text = _with_tables(text, result)
        plot, draw = page.parent / f"plots/{result.suite}.png", load_suite(result.suite).draw
        is_current = plot.exists() and digest(result).encode() in plot.read_bytes()
        if draw and f"(plots/{plot.name})" in text and not is_current:
            stale.append(plot)
            if write:
                save_plot(result, draw, plot)
    if text != page.read_text():
        stale.append(page)
        if write:
            page.write_text(text)
    return stale


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.publish", description=__doc__)
    parser.add_argument("files", nargs="*", type=Path, metavar="JSON", help="written by `python -m bench`")
    files = parser.parse_args(argv).files
    try:
        for result in [read_result(path) for path in files]:
            result.save(RESULTS)
        for path in update_docs(RESULTS, PAGE, write=True):
            print(f"wrote {path}")
    except ValueError as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
