"""Any serving problem gets kernels that fit each GPU. This needs none."""

import dataclasses
import functools
import random
import re

import jax
import pytest

import jax_fmha
from jax_fmha._cli.program_kernels import kernels_of
from tests.support import plans
from tests.support.attention.mixes import FP8, INT8

OPTIONS = (
    "reproducible", "return_max_score", "softcap", "local_window_size", "sinks", "alibi_slopes",
    "key_scale", "value_scale", "bias", "mask", "segment_ids",
)  # fmt: skip


@dataclasses.dataclass(frozen=True)
class Step:
    form: str  # As in a Mix.
    examples: int
    queries: int  # In all if the batch is flat, and otherwise for each example.
    pages: int  # For each example.
    page_size: int
    heads: tuple[int, int]
    dims: tuple[int, int]
    dtypes: tuple[str, str, str]
    latent: bool
    options: tuple[str, ...]

    def explain(self, device):
        def floats(*shape, dtype="float32"):
            return jax.ShapeDtypeStruct(shape, dtype)

        ints = functools.partial(floats, dtype="int32")
        batch, keys, (heads, key_heads) = self.examples, self.pages * self.page_size, self.heads
        outer = () if self.form == "flat" else (batch,)
        cache = (batch, keys) if self.form == "contiguous" else (999, self.page_size)
        query = floats(*outer, self.queries, heads, self.dims[0], dtype=self.dtypes[0])
        key, value = (floats(*cache, key_heads, self.dims[i], dtype=self.dtypes[i + 1]) for i in (0, 1))
        every = {
            "reproducible": True,
            "return_max_score": True,
            "softcap": 30.0,
            "local_window_size": (1500, 0),
            "sinks": floats(heads),
            "alibi_slopes": floats(heads),
            "key_scale": floats(key_heads),
            "value_scale": floats(),
            "bias": floats(*outer, 1, self.queries, keys, dtype=self.dtypes[0]),
            "mask": floats(self.queries, keys, dtype="bool"),
            "segment_ids": (ints(*outer, self.queries), ints(batch, keys)),
        }
        options = {name: every[name] for name in self.options} | {"device": device}
        if self.form == "contiguous":
            return jax_fmha.explain(query, key, value, key_value_seq_lengths=ints(batch), **options)
        options |= {"page_table": ints(batch, self.pages), "lengths": ints(batch)}
        options |= {"query_starts": ints(batch + 1)} if self.form == "flat" else {}
        options |= {"value_dim": self.dims[1]} if self.latent else {"value": value}
        return jax_fmha.explain(query, key, **options)


def random_step(rng):
    form, key_heads = rng.choice(["flat", "flat", "padded", "contiguous"]), rng.choice([1, 2])
    latent, dtype = form != "contiguous" and rng.random() < 0.25, rng.choice(["bfloat16", "float16"])
    dims = [rng.choice([21, 64, 128, 256, 576, 8 * rng.randint(1, 72)]) for _ in "kv"]
    page_size, stored = rng.choice([1, 3, 8, 16, 48, 256]), [dtype, dtype, FP8, INT8]
    return Step(
        form,
        examples=rng.choice([1, 3, 64, 257, 265, 1500]),
        queries=rng.choice([1, 2, 16, 17, 32, 64, 65, 300, 2048]),
        pages=-(-rng.choice([1, 60, 700, 1024, 5000]) // page_size),
        page_size=page_size,
        heads=(key_heads * rng.choice([1, 1, 4, 5, 12, 16, 48, 71, 128]), key_heads),
        dims=(max(dims), min(dims)) if latent else (dims[0], rng.choice(dims)),
        dtypes=("float32",) * 3 if rng.random() < 0.1 else (dtype, rng.choice(stored), rng.choice(stored)),
        latent=latent,
        options=tuple(name for name in OPTIONS if rng.random() < 0.15),
    )


@pytest.mark.parametrize("name", plans.DEVICES)
def test_every_step_gets_a_plan_that_fits(name):
    rng, device = random.Random(name), plans.DEVICES[name]
    for _ in range(60 if name == "sm_90" else 10):
        step = random_step(rng)
        for kernel in step.explain(name).forward:  # The planner itself checks the scratch memory.
            assert kernel.shared_bytes <= device.shared_bytes_per_block, step
            assert kernel.blocks > 0 and 0 < kernel.threads <= 1024, step


@pytest.mark.parametrize("queries", [1, 17, 300])
@pytest.mark.parametrize("dims", [(64, 64), (192, 128)])
@pytest.mark.parametrize("options", [(), ("bias",)])
def test_a_reproducible_steps_blocks_do_not_depend_on_the_caches_size(queries, dims, options):
    """A row's bits depend on how its keys are cut into blocks. Only some sizes let TMA load a bias."""
    step = Step(
        "contiguous", 2, queries, 1, 0, (2, 2), dims, ("bfloat16",) * 3, False, ("reproducible", *options)
    )

    def blocks(keys):
        kernels = dataclasses.replace(step, page_size=keys).explain("sm_90").forward
        (source,) = (kernel.source for kernel in kernels if kernel.name.startswith("attention_forward"))
        return re.findall(r"\.(?:block_keys|block_rows|one_block) = \w+", source)

    assert blocks(1000) and blocks(40) == blocks(1000) == blocks(1001)


@pytest.mark.parametrize("is_flat", [True, False])
def test_a_symbolic_call_may_have_over_2_to_the_31_bytes_of_scratch_memory(is_flat):
    def attend(query, pool, table, lengths, starts):
        return jax_fmha.paged_attention(
            query, pool, None, table, lengths, query_starts=starts if is_flat else None, value_dim=512,
            reproducible=True,
        )  # fmt: skip

    def arguments(batch, pages):
        shapes = (*((batch,) if is_flat else (batch, 1)), 128, 576), (999, 64, 1, 576)
        ints = (batch, pages), (batch,), (batch + 1,)
        return *(jax.ShapeDtypeStruct(x, "bfloat16") for x in shapes), *(
            jax.ShapeDtypeStruct(x, "int32") for x in ints
        )

    exported = jax.export.export(
        jax.jit(attend), platforms=["cuda"], disabled_checks=jax_fmha.DISABLED_EXPORT_CHECKS
    )(*arguments(*jax.export.symbolic_shape("b, p")))
    program = jax.jit(exported.call).trace(*arguments(300, 2048)).lower(lowering_platforms=("cuda",))
    kernels = kernels_of(program.as_text().encode(), plans.H100)
    assert kernels[-1].name == "attention_split_kv_reduce"
