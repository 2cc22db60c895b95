"""`python -m jax_fmha bench` gives all three the same problem, and a reason for each that cannot run."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_fmha.__main__ import main
from jax_fmha._cli.bench import command, contenders, formula, race
from jax_fmha._measure import timing

SHAPE = "--batch 2 --length 16 --heads 4 --key-heads 2 --head-dim 8"
ROW = re.compile(r" *([\d.]+) ms +([\d.]+|-) +([\d.,]+) MiB +(\S+)")


@pytest.fixture
def bench(monkeypatch, capsys):
    """Returns what follows each name in each table."""
    monkeypatch.setattr(timing, "BURST_SECONDS", 0)
    monkeypatch.setattr(timing, "REST_SECONDS", 0)
    if jax.default_backend() != "gpu":
        monkeypatch.setattr(command, "gpu_name", lambda: "a CPU")

    def run(flags, status=0):
        assert main(["bench", *f"{SHAPE} --rounds 1 {flags}".split()]) == status
        tables = [block.splitlines() for block in capsys.readouterr().out.split("\n\n")[1:-1]]
        return {head.split()[0]: dict(row.split(maxsplit=1) for row in rows) for head, *rows in tables}

    return run


def error_in(row):
    cells = ROW.fullmatch(row)
    assert cells, row
    return float(cells[4])


def test_both_passes(bench):
    tables = bench("--causal")
    assert list(tables) == ["forward", "training"]
    for rows in tables.values():
        assert ROW.fullmatch(rows["jax_fmha"])[2] == "1.00"
        assert all(1e-4 < error_in(rows[name]) < 0.01 for name in ("jax_fmha", "XLA"))  # That of bfloat16.


def test_cpu_is_refused(monkeypatch, capsys):
    monkeypatch.setattr(jax, "local_devices", functools.partial(jax.local_devices, backend="cpu"))
    assert main(["bench"]) == 1
    assert "need an NVIDIA GPU, but JAX runs on cpu" in capsys.readouterr().err


OPTIONS = {
    "packed": "--only training --causal --window 5 --segments 3 --padding 0.3 --bias --alibi",
    "formula": "--only training --padding 0.3 --softcap 2 --sinks --dropout 0.5 --value-dim 4 --window 3,1",
    "step": "--only forward --length 1 --key-length 16 --causal --padding 0.6 --alibi",
    "chunk": "--only forward --length 3 --key-length 16 --causal --padding 0.5",
    "cached_window": "--only forward --length 1 --key-length 16 --window 2,0",
    "cross": "--only forward --key-length 7 --padding 0.5 --reproducible",
}


@pytest.mark.parametrize("flags", OPTIONS.values(), ids=OPTIONS)
@pytest.mark.slow_except("step")
def test_all_compute_the_same_problem(bench, flags, monkeypatch):
    monkeypatch.setattr(formula, "_SCORES_AT_ONCE", 2 * 4 * 5 * 16)  # Three chunks and a row.
    (rows,) = bench(f"--dtype float32 --precision highest {flags}").values()
    assert all(error_in(rows[name]) < 2e-6 for name in ("jax_fmha", "XLA"))
    assert ("has no softcap and no sinks" if "--sinks" in flags else "takes no float32") in rows["cuDNN"]


@pytest.mark.gpu
@pytest.mark.parametrize(
    "flags", ["", "--causal --window 63,0", "--causal --padding 0.3", "--segments 2 --bias"]
)
def test_cudnn_computes_the_same_problem(bench, flags):
    for rows in bench(f"--length 256 --head-dim 64 {flags}").values():
        assert all(error_in(row) < 0.01 for row in rows.values())


def test_wrong_results_and_failures_stay_in_their_rows(bench, monkeypatch):
    def exhausted(problem, arrays):
        raise RuntimeError("RESOURCE_EXHAUSTED: no 9 GiB\nand a long account")

    def refuses(problem, arrays):
        raise NotImplementedError("no such head dim")

    fakes = {"jax_fmha": refuses, "cuDNN": exhausted, "XLA": lambda _, arrays: 0 * arrays["query"]}
    monkeypatch.setattr(race, "CONTENDERS", fakes | {"NaN": lambda _, arrays: jnp.nan * arrays["query"]})
    rows = bench("--only forward", status=1)["forward"]
    assert rows["jax_fmha"] == "did not run: NotImplementedError: no such head dim"
    assert rows["cuDNN"] == "did not run: out of memory: no 9 GiB"
    assert error_in(rows["XLA"]) == 1 and error_in(rows["NaN"]) == np.inf


def test_what_cannot_fit_is_not_run(bench, monkeypatch):
    check_room = contenders.check_room
    monkeypatch.setattr(contenders, "free_bytes", lambda: 2**30)
    monkeypatch.setattr(contenders, "check_room", lambda what, needed: check_room(what, needed << 40))
    monkeypatch.setattr(formula, "in_chunks", lambda *_: check_room("it takes", 2**60))
    rows = bench("--only forward")["forward"]
    assert "out of memory: the scores alone take" in rows["XLA"]
    assert ROW.fullmatch(rows["jax_fmha"])[4] == "-" and "did not run: out of memory" in rows["The"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--key-heads 3", "--heads must be a multiple of --key-heads"),
        ("--causal --key-length 8", "--key-length must be at least --length"),
        ("--segments 2 --key-length 32", "leave --key-length out"),
        ("--softcap -1", "softcap must be positive"),
    ],
)
def test_flags_that_disagree(flags, message, capsys):
    assert main(["bench", *f"{SHAPE} {flags}".split()]) == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    "flags", ["--window 1,2,3", "--window 4,None", "--dropout 1", "--padding x", "--batch 0"]
)
def test_bad_value(flags, capsys):
    with pytest.raises(SystemExit):
        main(["bench", *flags.split()])
    assert f"argument {flags.split()[0]}: expected" in capsys.readouterr().err
