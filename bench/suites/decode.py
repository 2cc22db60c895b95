"""Attention of one or a few queries over a long KV cache."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jax_fmha
from bench.harness.chain import JaxChain, Link, plan_chain
from bench.harness.race import Checked, Settings, in_threads, race
from bench.harness.report import GB_A_SECOND, Line, table, times, title, versus
from bench.harness.results import OURS, Row
from bench.harness.suite import Suite
from bench.suites.attention.reference import TOLERANCE
from bench.suites.kv_cache import DTYPE, PAGE_SIZE, attend_contiguous, dense_output, shuffled_table
from jax_fmha._measure.arrays import QUICK_COMPILE, noise, relative_error

DISPATCHES = 16  # Of about 10 ms.
PAGED, EIGHTH = f"{OURS} paged", f"{OURS} 1/8 full"


class Cache(NamedTuple):
    key: Array
    value: Array


@dataclasses.dataclass(frozen=True)
class DecodeCase:
    batch: int
    queries: int
    size: int  # Of the cache, in positions.
    query_heads: int = 32
    key_heads: int = 8
    head_dim: int = 128

    @property
    def name(self) -> str:
        heads = f"N{self.query_heads}-K{self.key_heads}-H{self.head_dim}"
        return f"B{self.batch}-T{self.queries}-S{self.size}-{heads}"

    def cache_bytes(self, filled: int) -> int:
        return 2 * self.batch * filled * self.key_heads * self.head_dim * jnp.dtype(DTYPE).itemsize

    def query(self, index: int) -> Array:
        return noise(3 * index, DTYPE, self.batch, self.queries, self.query_heads, self.head_dim)

    def cache(self, index: int) -> Cache:
        shape = self.batch, self.size, self.key_heads, self.head_dim
        return Cache(noise(3 * index + 1, DTYPE, *shape), noise(3 * index + 2, DTYPE, *shape))


_CASES = [
    DecodeCase(batch=32, queries=1, size=4096),
    DecodeCase(batch=1, queries=1, size=32_768),
    DecodeCase(batch=4, queries=8, size=16_384),
]


@jax.jit
def _in_shuffled_pages(cache: Cache) -> Cache:
    key, value = (x.reshape(-1, PAGE_SIZE, *x.shape[2:]) for x in cache)
    order = np.argsort(shuffled_table(len(cache.key), len(key)), axis=None)
    return Cache(key[order], value[order])


def _ours(query: Array, cache: Cache, lengths: Array) -> Array:
    return attend_contiguous(query, *cache, lengths)


def _ours_paged(query: Array, pages: Cache, lengths: Array) -> Array:
    return jax_fmha.paged_attention(query, *pages, shuffled_table(len(query), len(pages.key)), lengths)


@dataclasses.dataclass(frozen=True)
class Contender:
    attend: Callable[[Array, Cache, Array], Array]
    store: Callable[[Cache], Cache] = lambda cache: cache
    filled_share: float = 1
    causal: bool = True

    def filled(self, case: DecodeCase) -> int:
        return int(case.size * self.filled_share)

    def link(self, case: DecodeCase) -> Link:
        """The calls of a chain share their lengths, as a model's layers do. Kernels read them at run time."""
        return lambda query, cache: self.attend(query, cache, jnp.full(case.batch, self.filled(case)))


def _jax_peer(implementation: Literal["cudnn", "xla"]) -> Contender:
    """JAX's function cannot align a causal mask with the last key. So it gets none, its best case."""
    return Contender(
        lambda query, cache, _: jax.nn.dot_product_attention(query, *cache, implementation=implementation),
        causal=False,
    )


OUR_CONTENDERS = {
    OURS: Contender(_ours),
    PAGED: Contender(_ours_paged, store=_in_shuffled_pages),
    EIGHTH: Contender(_ours, filled_share=1 / 8),
}
PEERS = {"cudnn": _jax_peer("cudnn"), "xla": _jax_peer("xla")}


@functools.partial(jax.jit, compiler_options=QUICK_COMPILE)
def _error(result: Array, query: Array, cache: Cache, filled: int, causal: bool) -> Array:
    ends = filled - causal * jnp.arange(query.shape[1])[::-1]
    return relative_error(result, dense_output(query, *cache, ends))


def _compile(case: DecodeCase, contender: Contender) -> JaxChain:
    query, cache = jax.eval_shape(lambda: (case.query(0), contender.store(case.cache(0))))
    read = case.cache_bytes(contender.filled(case))
    return JaxChain(contender.link(case), query, cache, plan_chain(read, read), {})


def _warm_up(case: DecodeCase, contender: Contender) -> None:
    """Compiles our kernels, and the small programs that make and check a chain's operands."""
    query, cache = case.query(0), case.cache(0)
    result = jax.jit(contender.link(case))(query, contender.store(cache))
    _error(result, query, cache, case.size, True).block_until_ready()


def _race(
    case: DecodeCase, field: Mapping[str, Contender], chains: Mapping[tuple, Future[JaxChain]], rounds: int
) -> Row:
    cache = functools.cache(case.cache)

    def check(name: str) -> Checked:
        contender = field[name]
        chain, filled = chains[case, contender].result(), contender.filled(case)
        queries = [case.query(index) for index in range(chain.plan.operands)]
        caches = [cache(index) for index in range(chain.plan.operands)]
        runner = chain.bind(queries, list(map(contender.store, caches)))
        results = runner.results()
        error = max(
            float(_error(results[end], queries[end], caches[end], filled, contender.causal))
            for end in (0, len(caches) - 1)
        )
        figures = {"bytes": case.cache_bytes(filled)}
        return Checked(runner.repeat, {"output": error}, figures, chain.plan.calls, DISPATCHES)

    return race(Row(case.name, dataclasses.asdict(case), TOLERANCE), field, check, rounds)


def _measure(cases: Sequence[DecodeCase], settings: Settings) -> Iterator[Row]:
    field = OUR_CONTENDERS | settings.chosen(PEERS)
    chains = in_threads(
        "compiling the programs", _compile, itertools.product(cases, field.values()), settings
    )
    in_threads(
        "compiling our kernels", _warm_up, itertools.product(cases, (field[OURS], field[PAGED])), settings
    )
    return (_race(case, field, chains, settings.rounds) for case in cases)


def _line(row: Row) -> Line:
    return {"case": "B{batch} T{queries} S{size}".format(**row.params)}, {
        "ours / fastest peer": f"{versus(row, GB_A_SECOND)}, {title(row.fastest_peer or '-')}",
        f"shuffled pages of {PAGE_SIZE}": times(row.speedup(over=PAGED)),
        "an eighth full": times(row.speedup(over=EIGHTH)),
    }


DECODE = Suite(_CASES, _measure, GB_A_SECOND, lambda rows: [table(map(_line, rows))])
