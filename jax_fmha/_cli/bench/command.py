"""Times attention of your shape and options against cuDNN and XLA, with memory and error."""

import argparse
import dataclasses
import math

import jax

from jax_fmha import __version__
from jax_fmha._attention.explain import explain
from jax_fmha._cli.bench.contenders import OURS
from jax_fmha._cli.bench.problem import Problem
from jax_fmha._cli.bench.race import Row, race
from jax_fmha._cli.parsing import size
from jax_fmha._core.explanation import describe

_PASSES = "forward", "training"
_LEGEND = """\
time:   the median for one call. Training is the forward pass and the gradients of the query, key and value.
ratio:  that time over jax_fmha's.
memory: what a call takes besides its inputs and results.
error:  the largest of the results' relative errors in the 2-norm, against the formula in float32{}."""


def _window(text: str) -> tuple[int, int]:
    sides = text.split(",")
    if len(sides) > 2 or not all(side.isdecimal() and int(side) < 2**30 for side in sides):
        raise argparse.ArgumentTypeError(f"expected one or two ints from 0, as in 1023,0, but got {text!r}")
    return int(sides[0]), int(sides[-1])


def _share(text: str) -> float:
    try:
        share = float(text)
    except ValueError:
        share = math.nan
    if not 0 <= share < 1:
        raise argparse.ArgumentTypeError(f"expected a number from 0 and under 1, but got {text!r}")
    return share


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("shape").add_argument
    add("--batch", type=size, default=4, metavar="B", help="%(default)s by default")
    add("--length", type=size, default=4096, metavar="T", help="of the queries; %(default)s by default")
    add(
        "--key-length",
        type=size,
        metavar="S",
        help="T by default; if more, the queries are the last positions",
    )
    add("--heads", type=size, default=16, metavar="N", help="of the queries; %(default)s by default")
    add("--key-heads", type=size, metavar="K", help="N by default")
    add("--head-dim", type=size, default=128, metavar="H", help="%(default)s by default")
    add("--value-dim", type=size, metavar="HV", help="the values' head dim; H by default")
    add("--dtype", choices=("bfloat16", "float16", "float32"), default="bfloat16", help="bfloat16 by default")

    add = parser.add_argument_group("options of attention").add_argument
    add("--causal", action="store_true", help="a query sees no later key")
    add("--window", type=_window, metavar="LEFT[,RIGHT]", help="a sliding window, as local_window_size")
    add("--segments", type=size, metavar="COUNT", help="pack so many equal documents into each sequence")
    add(
        "--padding", type=_share, default=0.0, metavar="SHARE", help="unequal lengths, with this mean padding"
    )
    add("--bias", action="store_true", help="a bias of [1, N, T, S], which is not trained")
    add("--alibi", action="store_true", help="ALiBi, with the usual slopes")
    add("--softcap", type=float, metavar="CAP", help="cap the scores with tanh")
    add("--sinks", action="store_true", help="an attention sink for each head")
    add("--dropout", type=_share, default=0.0, metavar="RATE", help="drop this share of the weights")
    add(
        "--precision",
        choices=("highest", "8bit"),
        help="highest: float32 with no TF32; 8bit: for jax_fmha only",
    )
    add("--reproducible", action="store_true", help="deterministic gradients; for jax_fmha only")

    add = parser.add_argument_group("measurement").add_argument
    add("--only", choices=_PASSES, help="both by default")
    add("--rounds", type=size, default=15, metavar="COUNT", help="bursts of calls; %(default)s by default")
    parser.set_defaults(run=run)


def _problem(args: argparse.Namespace) -> Problem:
    given = {field.name: getattr(args, field.name) for field in dataclasses.fields(Problem)}
    for name, default in (("key_length", "length"), ("key_heads", "heads"), ("value_dim", "head_dim")):
        given[name] = given[name] or given[default]
    return Problem(**given)


def _table(title: str, rows: dict[str, Row]) -> str:
    lines, ours = [f"{title:10}{'time':>13}{'ratio':>9}{'memory':>15}{'error':>10}"], rows[OURS]
    for name, row in rows.items():
        if row.failure:
            lines.append(f"{name:10}  did not run: {row.failure}")
            continue
        ratio = "-" if ours.failure else f"{row.seconds / ours.seconds:.2f}"
        error = "-" if row.error is None else f"{row.error:.1e}"
        memory = row.temporary_bytes / 2**20
        lines.append(f"{name:10}{row.seconds * 1e3:10.3f} ms{ratio:>9}{memory:11,.1f} MiB{error:>10}")
    return "\n".join(lines)


def gpu_name() -> str:
    device = jax.local_devices()[0]
    if describe(device) is None:
        raise RuntimeError(
            f"the kernels need an NVIDIA GPU, but JAX runs on {device.device_kind}. If you have one, "
            "`python -m jax_fmha doctor` says why it is not used"
        )
    return device.device_kind


def run(args: argparse.Namespace) -> int:
    problem, status = _problem(args), 0
    # This also refuses a bad option, before anything is compiled.
    explanation = explain(**jax.eval_shape(problem.arrays) | problem.options())
    print(f"{gpu_name()}, jax {jax.__version__}, jax_fmha {__version__}\n{problem}")
    print(f"{OURS} runs as {str(explanation).splitlines()[0]}", flush=True)
    for name in [args.only] if args.only else _PASSES:
        rows, missing_reference = race(problem, name == "training", args.rounds)
        print(f"\n{_table(name, rows)}", flush=True)
        if missing_reference:
            print(f"The reference for the errors did not run: {missing_reference}")
        status |= bool(rows[OURS].failure)
    print("\n" + _LEGEND.format(", with no dropout" * bool(problem.dropout)))
    return status
