"""The command line."""

import argparse
import os
import re
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import jax

from bench.harness.race import Pass, Settings
from bench.harness.suite import run
from bench.suites import SUITES, load_suite
from bench.suites.attention import contenders as attention_contenders
from bench.suites.quantized_matmul import contenders as matmul_contenders

PEER_NAMES = tuple({**attention_contenders.PEERS, **matmul_contenders.PEERS})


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
        epilog="suites:\n" + "\n".join(f"  {name:12} {purpose}" for name, (_, purpose) in SUITES.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add, jobs = parser.add_argument, min(16, os.cpu_count() or 1)
    add("suites", nargs="*", type=_suite, metavar="SUITE", help="default: all")
    add("--cases", type=_pattern, default="", metavar="REGEX", help="only cases whose name holds a match")
    add("--list", action="store_true", help="print the cases' names and stop")
    add("--peers", nargs="*", choices=PEER_NAMES, default=PEER_NAMES, help="only these of a suite's peers")
    add("--passes", nargs="+", type=Pass, choices=list(Pass), default=list(Pass), help="default: both")
    add("--rounds", type=_positive, default=5, help="timings a median (default: %(default)s)")
    add("--jobs", type=_positive, default=jobs, help="compiling threads (default: %(default)s)")
    add("--out", type=Path, default="bench-results", help="folder for JSON and plots (default: %(default)s)")
    add("--commit", help="the commit to record in the results (default: that of the git checkout)")
    return parser


def _git_commit() -> str:
    """Empty outside a git checkout."""
    command = "git describe --always --dirty --exclude '*'"
    git = subprocess.run(command, shell=True, cwd=Path(__file__).parent, capture_output=True, text=True)
    return git.stdout.strip()


def main(argv: Sequence[str] | None = None) -> int:
    """Returns the exit status: 1 if jax_fmha gave a wrong result or none, 2 if nothing could be run."""
    parser = _make_parser()
    args = parser.parse_args(argv)
    suites = {name: load_suite(name) for name in args.suites or SUITES}
    cases = {name: [c for c in suite.cases if args.cases.search(c.name)] for name, suite in suites.items()}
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

    commit = args.commit or _git_commit()
    settings = Settings(args.out, tuple(args.peers), args.rounds, args.jobs, tuple(args.passes), commit)
    failed = []
    for name, suite in suites.items():
        print(f"\n== {name}: {SUITES[name][1] if cases[name] else 'no case matches'}\n", flush=True)
        if cases[name] and not run(name, suite, cases[name], settings):
            failed.append(name)
    if failed:
        print(f"FAILED: jax_fmha gave a wrong result, or none, in {', '.join(failed)}", file=sys.stderr)
    return 1 if failed else 0
