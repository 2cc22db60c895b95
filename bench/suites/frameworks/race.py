"""A training step of each framework's transformer, with `jax_fmha.override()` and without it."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jax_fmha
from bench.harness.race import Checked, Settings, attempt, in_threads, race
from bench.harness.report import MIB, MILLISECONDS, Line, cell, table, times
from bench.harness.results import OURS, Row
from bench.harness.suite import Suite
from bench.suites.frameworks import training
from bench.suites.frameworks.training import FRAMEWORKS, VOCABULARY, Config
from jax_fmha._measure.timing import Runner, jax_runner, temporary_bytes

ORIGINAL = "original"
_TOLERANCE = 0.05  # Both compute a whole model in bfloat16, and some originals their softmax too.
_TITLES = {"keras": "Keras 3", "equinox": "Equinox", "linen": "Flax linen", "nnx": "Flax nnx"}


@dataclasses.dataclass(frozen=True)
class Case:
    framework: str
    config: Config
    batch: int

    @property
    def name(self) -> str:
        config = self.config
        shape = f"H{config.head_dim}-T{config.length}-B{self.batch}-N{config.heads}-L{config.layers}"
        return f"{self.framework}{'-dropout' * (config.dropout > 0)}-{shape}"


_CASES = [
    Case(framework, Config(layers=2, heads=8, head_dim=128, length=4096, dtype="bfloat16", dropout=rate), 2)
    for rate in (0.0, 0.1)
    for framework in FRAMEWORKS
    # With dropout Keras makes its causal mask by cumsum, which XLA takes over three minutes to fold.
    if not (rate and framework == "keras")
]


def _lowered(case: Case) -> tuple[dict[str, jax.stages.Lowered], tuple[Any, ...]]:
    """Each contender's step, and their arguments."""
    model = training.builder(case.framework)(case.config)
    tokens = np.random.default_rng(0).integers(VOCABULARY, size=(case.batch, case.config.length + 1))
    arguments = training.first_state(model.parameters), jnp.asarray(tokens, jnp.int32), jax.random.key(0)
    step = training.training_step(model)
    with jax_fmha.override() as fused:
        ours = step.lower(*arguments)
    if (report := fused.report()).left or not report.taken:
        raise RuntimeError(f"override did not take all the model's attention: {report}")
    return {OURS: ours, ORIGINAL: step.lower(*arguments)}, arguments


def _errors(case: Case, results: Any, originals: Any) -> dict[str, float]:
    """Relative to the original, in the 2-norm. With dropout each has its own pattern, and so its gradient."""

    def compared(state: training.State, loss: Array) -> dict[str, np.ndarray]:
        # After Adam's first step, they are a multiple of the gradient.
        moments = jax.tree.leaves(state.optimizer[0].mu)
        gradient = {} if case.config.dropout else {"gradient": np.concatenate(jax.device_get(moments), None)}
        return {"loss": np.asarray(loss), **gradient}

    found, expected = compared(*results), compared(*originals)
    return {name: float(np.linalg.norm(found[name] - x) / np.linalg.norm(x)) for name, x in expected.items()}


def _measure(cases: Sequence[Case], settings: Settings) -> Iterator[Row]:
    for case in cases:  # Imports on several threads can deadlock.
        attempt(training.builder, case.framework)
    lowered = in_threads("building and tracing the models", _lowered, zip(cases), settings)
    # A framework's programs share most matmuls, and XLA reuses only finished autotuning. So they take turns.
    jobs = [(case, name) for name in (OURS, ORIGINAL) for case in cases]
    jobs.sort(key=lambda job: job[0].config.dropout)

    def runner(case: Case, name: str) -> Runner:
        return jax_runner(functools.partial(programs[case, name].result(), *lowered[case,].result()[1]))

    def check(case: Case, name: str) -> Checked:
        own, figures = runner(case, name), {"temporary_bytes": temporary_bytes(programs[case, name].result())}
        results = own.results()
        errors = _errors(case, results, runner(case, ORIGINAL).results()) if name == OURS else {}
        return Checked(own.repeat, errors, figures)

    programs = in_threads(
        "compiling the programs",
        lambda case, name: lowered[case,].result()[0][name].compile(),
        jobs,
        dataclasses.replace(settings, jobs=min(settings.jobs, len(FRAMEWORKS))),
    )
    in_threads("compiling our kernels", lambda case: runner(case, OURS).repeat(1), zip(cases), settings)
    for case in cases:
        row = Row(case.name, dataclasses.asdict(case), _TOLERANCE)
        yield race(row, (OURS, ORIGINAL), functools.partial(check, case), settings.rounds)


def _line(row: Row) -> Line:
    cells = {
        f"{heading}, {unit.title}": cell(row, name, unit)
        for unit in (MILLISECONDS, MIB)
        for heading, name in (("without", ORIGINAL), ("with", OURS))
    }
    labels = {
        "framework": _TITLES[row.params["framework"]],
        "dropout": f"{row.params['config']['dropout']:g}",
    }
    return labels, cells | {"speedup": times(row.speedup())}


OVERRIDE = Suite(_CASES, _measure, MILLISECONDS, lambda rows: [table(map(_line, rows))])
