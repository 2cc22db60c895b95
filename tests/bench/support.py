import re
import sys

from bench.suites.attention import contenders

PNG = b"\x89PNG"


def lines_of(text):
    """The cells of each line of the Markdown tables in a text, without the rules."""
    lines = re.findall(r"^\| (?!---)(.*) \|$", text, re.MULTILINE)
    return [[cell.strip() for cell in line.split("|")] for line in lines]


def replace_peer(monkeypatch, name, prepare):
    monkeypatch.setattr(contenders, "replaced_" + name, prepare, raising=False)
    monkeypatch.setitem(contenders.PEERS, name, f"contenders:replaced_{name}")


def replace_packages(monkeypatch, packages):
    """The peers' modules import these in place of the real ones, for one test. None is not installed."""
    for name, package in packages.items():
        monkeypatch.setitem(sys.modules, name, package)
    users = [f"attention.{x}" for x in ("fa3", "fa4", "flex", "tokamax_peer", "torch_program")]
    users += ["quantized_matmul.bitsandbytes_peer", "ragged_matmul.tokamax_peer"]
    for name in ("bench.harness.torch_interop", *(f"bench.suites.{x}" for x in users)):
        monkeypatch.setitem(sys.modules, name, None)  # So that what the test imports is dropped after it.
        del sys.modules[name]
