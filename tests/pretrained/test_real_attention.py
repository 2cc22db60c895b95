"""What the attention layers of GPT-2 and T5-small get from real text meets the accuracy rule."""

import jax.numpy as jnp
import numpy as np
import pytest

from tests.support.accuracy import violations
from tests.support.attention.case import Case
from tests.support.backends import UnderJax
from tests.support.paths import ROOT

OPTIONS = {
    "gpt2": {"is_causal": True},
    "t5_encoder": {"scale": 1.0},
    "t5_decoder": {"scale": 1.0, "is_causal": True},
    "t5_cross": {"scale": 1.0},
}
# In GPT-2 all rows attend to the first key, and the queries have one outsize dim. So a head's largest error
# is that of a single value, and mostly chance, unless it is taken over several cotangents.
COTANGENTS = 8


def one_head(head, name, x):
    if name == "mask":
        return x
    return x.take([head], axis=1 if name.endswith("bias") else 2)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("kind", OPTIONS)
@pytest.mark.parametrize(
    "implementation", ["xla", *(pytest.param(name, marks=pytest.mark.gpu) for name in ("cuda", "cuda:warp"))]
)
@pytest.mark.slow_except("gpt2-float16")
def test_every_head_meets_the_rule(implementation, kind, dtype):
    with np.load(ROOT / f"tests/data/pretrained_attention/{kind}.npz") as file:
        origins = file["layers_and_heads"].tolist()
        operands = [file[name].astype(jnp.dtype(dtype)) for name in ("query", "key", "value")]
        arrays = {
            name: file[name].astype(type_)
            for name, type_ in (("bias", jnp.dtype(dtype)), ("mask", bool))
            if name in file
        }
    if kind == "gpt2":
        operands = [np.repeat(x, COTANGENTS, axis=0) for x in operands]
    (batch, queries, heads, head_dim), keys = operands[0].shape, operands[1].shape[1]
    case = Case(queries, keys, head_dim, dtype, heads=(heads, heads), batch=(batch,), **OPTIONS[kind])
    inputs = [*operands, *case.inputs()[3:]]
    results = UnderJax(implementation).run(case, inputs, **arrays)
    assert ("d_bias" in results) == ("bias" in arrays)

    # Head by head, or the large errors that an extreme one is allowed would excuse the others.
    for head, origin in enumerate(origins):
        own_results, own_arrays = (
            {name: one_head(head, name, x) for name, x in group.items()} for group in (results, arrays)
        )
        own_inputs = [x[:, :, [head]] for x in inputs]
        assert not violations(case, own_inputs, own_results, **own_arrays), f"layer and head {origin}"
