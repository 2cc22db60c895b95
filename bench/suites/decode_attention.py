"""Attention of a few queries over a cache: the cases, the contenders and their race."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jax_fmha
from bench.harness.chain import JaxChain, Link, plan_chain
from bench.harness.checked_rows import Checked, Row, check_and_time
from bench.harness.progress import progress
from bench.harness.settings import Settings
from bench.suites.attention.cases import noise
from bench.suites.attention.contenders import OURS
from bench.suites.attention.reference import QUICK_COMPILE, TOLERANCE, relative_error

DTYPE = "bfloat16"
PAGE_SIZE = 16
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
        return _draw(3 * index, self.batch, self.queries, self.query_heads, self.head_dim)

    def cache(self, index: int) -> Cache:
        key, value = (
            _draw(3 * index + i, self.batch, self.size, self.key_heads, self.head_dim) for i in (1, 2)
        )
        return Cache(key, value)


def _draw(seed: int, *shape: int) -> Array:
    return noise(seed, math.prod(shape), DTYPE).reshape(shape)


def _page_table(batch: int, pages: int) -> np.ndarray:
    return np.random.default_rng(0).permutation(pages).astype(np.int32).reshape(batch, -1)


@jax.jit
def _in_shuffled_pages(cache: Cache) -> Cache:
    key, value = (x.reshape(-1, PAGE_SIZE, *x.shape[2:]) for x in cache)
    order = np.argsort(_page_table(len(cache.key), len(key)), axis=None)
    return Cache(key[order], value[order])


def _ours(query: Array, cache: Cache, lengths: Array) -> Array:
    return jax_fmha.attention(
        query, *cache, is_causal=True, query_offset=lengths - query.shape[1], key_value_seq_lengths=lengths
    )


def _ours_paged(query: Array, pages: Cache, lengths: Array) -> Array:
    return jax_fmha.paged_attention(query, *pages, _page_table(len(query), len(pages.key)), lengths)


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
    """Against dense float32 attention, which shares no code with any contender."""
    batch, queries, _, head_dim = query.shape
    grouped = query.reshape(batch, queries, cache.key.shape[2], -1, head_dim)
    grouped, key, value = (x.astype(jnp.float32) for x in (grouped, cache.key, cache.value))
    scores = jnp.einsum("btkgh,bskh->btkgs", grouped, key, precision="highest") * head_dim**-0.5
    ends = filled - causal * jnp.arange(queries)[None, ::-1]
    visible = jax.lax.broadcasted_iota(jnp.int32, scores.shape, 4) < ends[..., None, None, None]
    expected = jnp.einsum(
        "btkgs,bskh->btkgh", jax.nn.softmax(scores, where=visible), value, precision="highest"
    )
    return relative_error(result, expected.reshape(result.shape))


def _compile(case: DecodeCase, contender: Contender) -> JaxChain:
    query, cache = jax.eval_shape(lambda: (case.query(0), contender.store(case.cache(0))))
    read = case.cache_bytes(contender.filled(case))
    return JaxChain(contender.link(case), query, cache, plan_chain(read, read), {})


def _warm_up(case: DecodeCase, contender: Contender) -> None:
    """Compiles our kernels, and the small programs that make and check a chain's operands."""
    query, cache = case.query(0), case.cache(0)
    result = jax.jit(contender.link(case))(query, contender.store(cache))
    _error(result, query, cache, case.size, True).block_until_ready()


def _check(
    case: DecodeCase, contender: Contender, compiled: Future[JaxChain], cache: Callable[[int], Cache]
) -> Checked:
    chain = compiled.result()
    queries = [case.query(index) for index in range(chain.plan.operands)]
    caches = [cache(index) for index in range(chain.plan.operands)]
    runner = chain.bind(queries, list(map(contender.store, caches)))
    results, filled = runner.results(), contender.filled(case)
    error = max(
        float(_error(results[end], queries[end], caches[end], filled, contender.causal))
        for end in (0, len(caches) - 1)
    )
    return Checked(error, runner.repeat, chain.plan.calls, case.cache_bytes(filled)).in_runs_of(DISPATCHES)


def race(cases: Sequence[DecodeCase], settings: Settings) -> Iterator[Row]:
    field = OUR_CONTENDERS | {name: peer for name, peer in PEERS.items() if name in settings.peers}
    progress(f"compiling {len(cases) * len(field)} programs and our kernels on {settings.jobs} threads")
    with ThreadPoolExecutor(settings.jobs) as pool:
        chains = {(case, name): pool.submit(_compile, case, field[name]) for case in cases for name in field}
    # This waits until now, so as not to disturb XLA's tuning. What fails here fails again in its check.
    with ThreadPoolExecutor(settings.jobs) as pool:
        for case, name in itertools.product(cases, (OURS, PAGED)):
            pool.submit(_warm_up, case, field[name])
    for case in cases:
        cache = functools.cache(case.cache)
        checks = {
            name: functools.partial(_check, case, field[name], chains[case, name], cache) for name in field
        }
        yield check_and_time(case.name, checks, TOLERANCE, settings.rounds)
