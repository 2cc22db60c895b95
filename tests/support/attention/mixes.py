"""A server's step: examples of unequal lengths over one cache, and how to hold it to the accuracy rule.

`mix.call()` gives a public function with its operands and options, and `random_mix` draws a mix."""

import dataclasses
import functools
import random
import zlib

import jax.numpy as jnp
import numpy as np

import jax_fmha
from tests.support.accuracy import violations
from tests.support.attention import functions
from tests.support.attention.case import Case
from tests.support.attention.dense import dense_attention
from tests.support.attention.paging import FAR

FP8, INT8 = "float8_e4m3fn", "int8"
_SPREAD = {FP8: 40, INT8: 30}  # The standard deviation of the stored numbers, if they have a scale.


@dataclasses.dataclass(frozen=True)
class Mix:
    examples: tuple[tuple[int, int], ...]  # Each one's number of queries, and of keys.
    page_size: int = 16
    heads: tuple[int, int] = (4, 2)
    head_dim: int = 16
    dtype: str = "bfloat16"
    # "flat" and "padded" are for `paged_attention`. "contiguous" is for `attention`, and so is "full", which
    # gives it no lengths, and needs equal examples that fill their pages.
    form: str = "flat"
    value_dim: int | None = None
    latent: bool = False
    stored: tuple[str | None, str | None] = (None, None)  # For the key and value. Ignored for float32.
    scales: str | None = None  # "scalar" or "heads".
    spare_rows: tuple[int, int] = (0, 3)  # Before and after those of a flat batch's examples.
    window: int | None = None
    softcap: float | None = None
    alibi: bool = False
    sinks: bool = False
    bias: bool = False
    mask: bool = False
    segments: bool = False
    mods: str | int | None = None  # As `functions.functions` takes it.
    max_score: bool = False
    reproducible: bool = False
    shares_pages: bool = True
    precision: str = "highest"

    def __str__(self):
        changed = [f for f in dataclasses.fields(self)[5:] if getattr(self, f.name) != f.default]
        extras = "".join(f"-{f.name}={getattr(self, f.name)}" for f in changed)
        sizes = "+".join(f"{queries}x{keys}" for queries, keys in self.examples)
        heads = f"N{self.heads[0]}K{self.heads[1]}H{self.head_dim}"
        return f"{sizes}-{heads}-page{self.page_size}-{self.dtype}{extras}".replace(" ", "").replace("'", "")

    @property
    def seed(self):
        return zlib.crc32(str(self).encode())

    @functools.cached_property
    def step(self):
        return _Step(self)

    def call(self):
        """The function, its operands and its options, which `functions.closed` makes keywords of."""
        return self.step.call()

    def run(self, backend):
        """The results by name. The mix must be one that `backend.fit` gave."""
        function, operands, options = self.call()
        return backend.forward(self, function, *operands, **options)


def _poisoned(x, keep):
    """int8 has no NaN."""
    poison = np.array(127 if x.dtype == np.int8 else np.nan, x.dtype)
    return np.where(np.expand_dims(keep, tuple(range(keep.ndim, x.ndim))), x, poison)


class _Step:
    """The arrays of a mix. Whatever no result may depend on holds NaN, or a wild page number."""

    def __init__(self, mix):
        self.mix, self.rng = mix, np.random.default_rng(mix.seed)
        self.counts, self.lengths = np.array(mix.examples, np.int32).T
        self.width = max(-(-self.lengths.max() // mix.page_size), 1) + (mix.form != "full")
        self.keys = int(self.width * mix.page_size)
        self.has_one_scale = mix.latent and mix.scales == "scalar"
        self._place_rows()
        self._fill_cache()
        self._draw_options()

    def _normal(self, *shape):
        return self.rng.standard_normal(shape, np.float32)

    def _place_rows(self):
        mix = self.mix
        self.starts = (mix.spare_rows[0] + np.cumsum([0, *self.counts])).astype(np.int32)
        if mix.form == "flat":
            shape = (self.starts[-1] + mix.spare_rows[1],)
            self.rows = [np.s_[a:b] for a, b in zip(self.starts, self.starts[1:], strict=False)]
        else:
            shape = len(self.counts), self.counts.max()
            self.rows = [np.s_[b, :count] for b, count in enumerate(self.counts)]
        self.owned = np.zeros(shape, bool)
        for rows in self.rows:
            self.owned[rows] = True
        self.query, self.d_output = (
            _poisoned(self._normal(*shape, mix.heads[0], dim).astype(jnp.dtype(mix.dtype)), self.owned)
            for dim in (mix.head_dim, mix.value_dim or mix.head_dim)
        )

    def _pool(self, pages, dim, stored):
        """With its scale, or None."""
        mix, key_heads = self.mix, self.mix.heads[1]
        dtype = mix.dtype if stored is None or mix.dtype == "float32" else stored
        spread = _SPREAD.get(dtype, 3) if mix.scales else 1
        numbers = (self._normal(pages, mix.page_size, key_heads, dim) * spread).clip(-128, 127)
        scale = self.rng.uniform(0.5, 1.5, key_heads if mix.scales == "heads" else ()) / spread
        if mix.precision != "highest":  # The plain formula then rounds the same numbers to TF32.
            scale = 2 ** np.round(np.log2(scale))
        return numbers.astype(jnp.dtype(dtype)), np.asarray(scale, np.float32) if mix.scales else None

    def _fill_cache(self):
        mix, size = self.mix, self.mix.page_size
        needed = -(-self.lengths // size)
        pages = int(needed.sum()) + 2
        self.table = np.zeros((len(needed), self.width), np.int32)
        self.table[np.arange(self.width) < needed[:, None]] = self.rng.permutation(pages)[:-2]
        for b in range(1, len(needed), 2) if mix.shares_pages else ():
            common = self.rng.integers(min(self.lengths[b - 1 : b + 1]) // size + 1)
            self.table[b, :common] = self.table[b - 1, :common]
        key = self._pool(pages, mix.head_dim, mix.stored[0])
        value = self._pool(pages, mix.value_dim or mix.head_dim, mix.stored[not mix.latent])
        self.pools = key[0], key[0][..., : mix.value_dim] if mix.latent else value[0]
        self.scales = key[1], key[1] if self.has_one_scale else value[1]

    def _draw_options(self):
        """Those of the cells have the rows first, so that `self.rows` indexes them."""
        mix, rng, heads, rows = self.mix, self.rng, self.mix.heads[0], self.owned.shape
        self.options, self.cells = {"softcap": mix.softcap}, {}
        if mix.window is not None:
            self.options["local_window_size"] = mix.window, 0
        if mix.alibi:
            self.options["alibi_slopes"] = (2.0 ** rng.uniform(-8, -3, heads)).astype(np.float32)
        if mix.sinks:
            self.options["sinks"] = rng.normal(1, 2, heads).astype(np.float32)
        if mix.mods is not None:
            self.options |= functions.functions(mix.mods)
            self.options |= functions.tables(rng, self.counts.shape, heads, self.keys)
        self.options = {name: x for name, x in self.options.items() if x is not None}
        if mix.bias:
            self.cells["bias"] = _poisoned(self._normal(*rows, heads, self.keys), self.owned).astype(
                self.query.dtype
            )
        if mix.mask:
            self.cells["mask"] = rng.random((*rows, 1, self.keys)) < 0.7
        sides = rows, (len(self.counts), self.keys)
        self.segments = [rng.choice(np.int32([-1, 0, 0, 0, 1, 1]), x) for x in sides if mix.segments]

    def gathered(self, pool):
        return pool[self.table].reshape(len(self.table), self.keys, *pool.shape[2:])

    def _paged_operands(self):
        mix, places = self.mix, np.arange(self.keys)
        first = self.lengths - self.counts - (self.keys if mix.window is None else mix.window)
        seen = (places >= first[:, None]) & (places < self.lengths[:, None]) & (self.counts[:, None] > 0)
        seen = seen.reshape(*self.table.shape, mix.page_size)
        slots = np.zeros(self.pools[0].shape[:2], bool)
        np.logical_or.at(slots, self.table, seen)
        wild = np.random.default_rng(mix.seed).choice([*FAR, 0, len(slots)], self.table.shape)
        key, value = (_poisoned(x, slots) for x in self.pools)
        table = np.where(seen.any(-1), self.table, wild).astype(np.int32)
        return self.query, key, None if mix.latent else value, table, self.lengths

    def call(self):
        mix = self.mix
        options = self.options | {name: x.swapaxes(-3, -2) for name, x in self.cells.items()}
        options |= {"reproducible": mix.reproducible}
        options |= {"segment_ids": tuple(self.segments)} if mix.segments else {}
        options |= dict(zip(("key_scale", "value_scale"), self.scales, strict=True)) if mix.scales else {}
        options |= {"value_scale": None} if self.has_one_scale else {}
        options |= {"value_dim": mix.value_dim} if mix.latent else {}
        if mix.form == "flat":
            options["query_starts"] = self.starts
        elif len(set(self.counts)) > 1:
            options["query_seq_lengths"] = self.counts
        if mix.form in ("flat", "padded"):
            return jax_fmha.paged_attention, self._paged_operands(), options
        options |= {"is_causal": True, "query_offset": self.lengths - self.counts}
        if mix.form == "contiguous":
            options["key_value_seq_lengths"] = self.lengths
        real = np.arange(self.keys) < self.lengths[:, None]
        return (
            jax_fmha.attention,
            (self.query, *(_poisoned(self.gathered(x), real) for x in self.pools)),
            options,
        )

    def example(self, b):
        """As a plain problem with no batch dims: its case, inputs and options."""
        mix, rows, (count, length) = self.mix, self.rows[b], self.mix.examples[b]
        key, value = (
            pool[self.table[b]].reshape(-1, *pool.shape[2:])[:length].astype(np.float64)
            * (1 if scale is None else scale[..., None])
            for pool, scale in zip(self.pools, self.scales, strict=True)
        )
        options = self.options | {
            name: x[rows].swapaxes(0, 1)[..., :length] for name, x in self.cells.items()
        }
        options |= {"is_causal": True, "query_offset": length - count}
        if mix.segments:
            options["segment_ids"] = self.segments[0][rows], self.segments[1][b, :length]
        for role in options.keys() & functions.ROLES:
            options[role] = functools.partial(_for_example, options[role], b)
        case = Case(
            count, length, mix.head_dim, mix.dtype, heads=mix.heads, batch=(), precision=mix.precision
        )
        d_residual = np.zeros((count, mix.heads[0]), np.float32)
        return case, (self.query[rows], key, value, self.d_output[rows], d_residual), options


def _for_example(function, example, *arguments):
    *first, b, h, p, j = arguments
    return function(*first, b + example, h, p, j)


def _max_score_violations(mix, found):
    """The rule, for a result that the examples of a flat batch share."""

    def tops(dtype, tf32):
        every = np.full((len(mix.examples), mix.heads[0]), -np.inf)
        for b in np.flatnonzero(mix.step.counts):
            _, inputs, options = mix.step.example(b)
            every[b] = dense_attention(*inputs, **options, dtype=dtype, tf32=tf32, return_max_score=True)[
                "max_score"
            ]
        return every.max(0) if mix.form == "flat" else every

    tf32 = mix.dtype == "float32" and mix.precision != "highest"
    with np.errstate(all="ignore"):
        exact, plain = tops(np.float64, False), tops(jnp.dtype(mix.dtype), tf32)
    finite = np.isfinite(exact)
    if found.shape != exact.shape or not np.array_equal(found[~finite], exact[~finite]):
        return {"max_score": f"is {found}, not {exact}"}
    error, plain_error = (np.abs(x[finite] - exact[finite]).max(initial=0) for x in (found, plain))
    allowed = 2 * plain_error + 32 * np.finfo(np.float32).eps * np.abs(exact[finite]).max(initial=0)
    return {} if error <= allowed else {"max_score": f"error {error:.3g}, allowed {allowed:.3g}"}


def mix_violations(mix, results):
    """Each example is held to the rule by itself. `results` may have any that have the query's rows, and the
    max score."""
    step, results = mix.step, {name: np.asarray(x) for name, x in results.items()}
    found = _max_score_violations(mix, results.pop("max_score")) if "max_score" in results else {}
    for name, x in results.items():
        if (x[~step.owned] != (-np.inf if name == "residual" else 0)).any():
            found[name] = "is not empty in the rows of no example"
    for b in np.flatnonzero(step.counts):
        case, inputs, options = step.example(b)
        own = violations(case, inputs, {name: x[step.rows[b]] for name, x in results.items()}, **options)
        found |= {f"{name} of example {b}": complaint for name, complaint in own.items()}
    return found


def check(mix, backend):
    """The rule's violations by a back end on a mix; empty if it passes."""
    mix, backend = backend.fit(mix)
    return mix_violations(mix, mix.run(backend))


def random_mix(seed, *, most_queries=40, most_keys=300, head_dims=(8, 16, 24, 64)):
    """Decodes, chunks and empty examples with random options. One example has nearly `most_keys`."""
    rng = random.Random(seed)

    def sometimes(x, share=0.25):
        return x if rng.random() < share else None

    def example(least_keys, most_keys):
        keys = rng.randint(least_keys, most_keys)
        return min(rng.choice([1, 1, rng.randint(2, 5), rng.randint(1, most_queries)]), keys), keys

    examples = [example(1, min(most_keys, 300)) for _ in range(rng.randint(1, 4))]
    examples += [example(most_keys * 3 // 4, most_keys), (0, rng.choice([0, 37]))]
    rng.shuffle(examples)
    key_heads, head_dim, latent = rng.choice([1, 2]), rng.choice(head_dims), rng.random() < 0.2
    stored = sometimes(rng.choice([(FP8, FP8), (FP8, FP8), (INT8, INT8), (FP8, INT8), (None, FP8)]), 0.5)
    narrower = [dim for dim in head_dims if dim <= head_dim]
    return Mix(
        tuple(examples),
        page_size=(1, 3, 8, 16, 48, 256)[seed % 6],
        heads=(key_heads * (1, 3, 4, 7, 8)[seed % 5], key_heads),
        head_dim=head_dim,
        dtype=rng.choice(["bfloat16", "float16"]),
        form=rng.choice(["flat"] * 4 + ["padded"] + ["contiguous"] * (not latent)),
        value_dim=rng.choice(narrower) if latent else sometimes(rng.choice(head_dims)),
        latent=latent,
        stored=stored or (None, None),
        scales=sometimes(rng.choice(["scalar", "heads"]), 0.9 if stored else 0.15),
        spare_rows=(rng.choice([0, 0, 5]), rng.choice([0, 3, 70])),
        window=sometimes(rng.choice([0, 20, most_keys // 2]), 0.35),
        softcap=sometimes(2.5),
        mods=sometimes("every-index", 0.15),
        **{name: rng.random() < 0.3 for name in ("sinks", "alibi", "max_score", "reproducible")},
        **{name: rng.random() < 0.15 for name in ("bias", "mask", "segments")},
    )
