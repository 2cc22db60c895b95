"""The command line."""

import argparse
import importlib
import re
import sys
from collections.abc import Sequence
from pathlib import Path

import jax

from bench.harness.settings import PEER_NAMES, Settings
from bench.suites import SUITES
from bench.suites.attention.cases import Pass


def _positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be 1 or more, but got {text}")
    return int(text)


def _pattern(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except re.error as error:
        raise argparse.ArgumentTypeError(f"{text!r} is not a regular expression: {error}") from error


def _suite(name: str) -> str:
    # Before Python 3.12, `choices` refuses an optional list of positionals when it is empty.
    if name not in SUITES:
        raise argparse.ArgumentTypeError(f"must be among {', '.join(SUITES)}, but got {name!r}")
    return name


def _make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m bench",
        description="Checks and races jax_fmha against its peers on an NVIDIA GPU.",
        epilog="suites:\n" + "\n".join(f"  {name:12} {purpose}" for name, purpose in SUITES.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add, defaults = parser.add_argument, Settings()
    add("suites", nargs="*", type=_suite, metavar="SUITE", help="default: all")
    add("--cases", type=_pattern, default="", metavar="REGEX", help="only cases whose name holds a match")
    add("--list", action="store_true", help="print the cases' names and stop")
    add("--peers", nargs="*", choices=PEER_NAMES, default=PEER_NAMES, help="only these of a suite's peers")
    add("--passes", nargs="+", type=Pass, choices=list(Pass), default=defaults.passes, help="default: both")
    add("--rounds", type=_positive, default=defaults.rounds, help="timings a median (default: %(default)s)")
    add("--jobs", type=_positive, default=defaults.jobs, help="compiling threads (default: %(default)s)")
    add("--out", type=Path, default=defaults.out, help="folder for JSON and plots (default: %(default)s)")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Returns the exit status: 1 if jax_fmha gave a wrong result or none, 2 if nothing could be run."""
    parser = _make_parser()
    args = parser.parse_args(argv)
    # Imported on demand, because only some suites need Flax.
    suites = {name: importlib.import_module(f"bench.suites.{name}") for name in args.suites or SUITES}
    cases = {name: [c for c in suite.CASES if args.cases.search(c.name)] for name, suite in suites.items()}
    if not any(cases.values()):
        parser.error(f"no case matches {args.cases.pattern!r}; --list without --cases names them")
    if args.list:
        print(*(f"{name:12} {case.name}" for name in suites for case in cases[name]), sep="\n")
        return 0
    if jax.default_backend() != "gpu":
        print(
            f"The benchmarks need an NVIDIA GPU, but JAX runs on {jax.default_backend()} here. "
            "If there is one, install jax_fmha with its cuda13 or cuda12 extra.",
            file=sys.stderr,
        )
        return 2

    settings = Settings(args.out, tuple(args.peers), tuple(args.passes), args.rounds, args.jobs)
    failed = []
    for name, suite in suites.items():
        print(f"\n== {name}: {SUITES[name] if cases[name] else 'no case matches'}", flush=True)
        if cases[name] and not suite.run(cases[name], settings):
            failed.append(name)
    if failed:
        print(f"FAILED: jax_fmha gave a wrong result, or none, in {', '.join(failed)}", file=sys.stderr)
    return 1 if failed else 0
