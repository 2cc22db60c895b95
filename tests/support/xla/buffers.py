"""Where XLA's GPU compiler puts our calls' buffers, and how often it makes each call. This needs no GPU."""

import collections
import dataclasses
import re
import tempfile
from pathlib import Path

import jax
import pytest

from tests.support.xla import programs

FUSION_ON = {"xla_gpu_enable_dynamic_slice_fusion": True}  # It is the default from jax 0.11.1 on.
needs_slices_in_place = pytest.mark.skipif(
    jax.__version_info__ < (0, 11, 1), reason="needs jax 0.11.1 or later; `make test-fusion` runs it"
)


@dataclasses.dataclass(frozen=True)
class Compiled:
    stablehlo: str
    hlo: str
    assignment: str  # XLA's dump of the buffer assignment, with each value's uses.

    @classmethod
    def of(cls, function, *arguments):
        """A jitted function, for an imagined H100."""
        mesh = programs.mesh_of(programs.imagined_h100s(), "auto", x=1)
        types = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=jax.NamedSharding(mesh, jax.P())),
            arguments,
        )
        lowered = function.lower(*types)
        with tempfile.TemporaryDirectory() as folder, programs.without_compilation_cache():
            hlo = lowered.compile(FUSION_ON | {"xla_dump_to": folder}).as_text()
            dumps = sorted(Path(folder).glob("*-buffer-assignment*.txt"))
            return cls(lowered.as_text(), hlo, "".join(path.read_text() for path in dumps))

    def overlaps(self):
        """The pairs of a result and an operand of one call that share bytes."""
        places, found = {}, []
        for index, allocation in enumerate(re.split(r"^allocation \d+:", self.assignment, flags=re.M)):
            for value, size, offset in re.findall(r"value: (<.*?>) \(size=(\d+),offset=(\d+)\)", allocation):
                places[value] = index, int(offset), int(offset) + int(size)
        uses = dict(
            re.findall(r"^(<.*?>).*\n positions:\n(?:  .*\n)* uses:\n((?:  .*\n)*)", self.assignment, re.M)
        )
        for call in _call_instructions(self.hlo):
            results = [x for x in places if re.match(rf"<\d+ {re.escape(call)}{{\d+}}", x)]
            operands = [x for x in places if f"  {call}, operand" in uses[x]]
            assert results and operands, f"the dump has no buffers of {call}"
            found += [(x, y) for x in results for y in operands if _share_bytes(places[x], places[y])]
        return found

    def clones(self):
        """How many more calls of each handler the compiled program has than the one that JAX lowered."""
        bodies = dict(re.findall(r"func\.func \w+ @([\w.]+)(.*?)^  }", self.stablehlo, re.M | re.S))

        def calls_in(name):
            own = collections.Counter(re.findall(r"custom_call @jax_fmha_[a-z]+_(\w+)", bodies[name]))
            return sum(map(calls_in, re.findall(r"\bcall @([\w.]+)", bodies[name])), own)

        return programs.kernel_calls(self.hlo) - calls_in("main")


def _fusions(hlo):
    """The dynamic-slice fusions that hold a call of ours, by name."""
    computations = re.findall(r"^(%dynamic-slice-fusion[\w.-]*) (.*?)^}", hlo, re.M | re.S)
    return {name: body for name, body in computations if 'custom_call_target="jax_fmha' in body}


def _call_instructions(hlo):
    """The instructions that own a call's buffers: the call itself, or the fusion around it."""
    fusions = _fusions(hlo)
    for body in fusions.values():
        hlo = hlo.replace(body, "\n")
    marks = 'custom_call_target="jax_fmha', *(f"calls={name}," for name in fusions)
    return [name for name, rest in re.findall(r"%([\w.-]+) = (.*)", hlo) if any(x in rest for x in marks)]


def _share_bytes(a, b):
    return a[0] == b[0] and max(a[1], b[1]) < min(a[2], b[2])


def slices_in_place(hlo):
    """How many slices XLA hands to our calls without copying them."""
    return sum(len(re.findall(r" (?:dynamic-)?slice\(", body)) for body in _fusions(hlo).values())
