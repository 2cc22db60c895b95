"""Each recipe of docs/examples/training.md gives the gradients that it does with dense attention."""

import ast
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_fmha
from tests.support.pages import PAGES

RECIPES = {
    "llama": "gradients(llama, llama_weights, x)",
    "gemma": "gradients(gemma, llama_weights, x, lefts)",
    "gpt_oss": "gradients(gpt_oss, gpt_oss_weights, x, lefts)",
    "mla": "gradients(mla, mla_weights, x)",
    "vit": "gradients(vit, vit_weights, x)",
    "swin": "gradients(swin, swin_weights, windows, regions)",
    "triangle": "gradients(triangle, triangle_weights, pairs)",
    "mean_flow": "jax.jit(jax.grad(mean_flow_loss))(vit_weights, *flow)",
}


def dense(
    query,
    key,
    value,
    bias=(),
    is_causal=False,
    segment_ids=None,
    local_window_size=None,
    softcap=None,
    sinks=None,
):
    dtype, group = query.dtype, query.shape[-2] // key.shape[-2]
    query, key, value = (
        x.astype(jnp.float32) for x in (query, key.repeat(group, -2), value.repeat(group, -2))
    )
    scores = jnp.einsum("...tnh,...snh->...nts", query, key, precision="highest") * query.shape[-1] ** -0.5
    scores = (softcap * jnp.tanh(scores / softcap) if softcap else scores) + sum(jax.tree.leaves(bias))
    behind = np.subtract.outer(*map(np.arange, scores.shape[-2:]))
    visible = (behind >= 0) | (not is_causal)
    if local_window_size:
        visible &= behind <= local_window_size[0]
    if segment_ids is not None:
        visible &= segment_ids[..., None, :, None] == segment_ids[..., None, None, :]
    total = jax.nn.logsumexp(scores, -1, keepdims=True, where=visible)
    total = total if sinks is None else jnp.logaddexp(total, sinks[:, None, None])
    weights = jnp.exp(jnp.where(visible, scores - total, -jnp.inf))
    return jnp.einsum("...nts,...snh->...tnh", weights, value, precision="highest").astype(dtype)


def definitions(library):
    """What the page defines. Its other statements are the recipes, which stay unrun."""
    (page,) = (page for page in PAGES if page.path.name == "training.md")
    module = ast.parse("\n".join(block.text for block in page.blocks))
    assert [ast.unparse(x) for x in module.body if isinstance(x, ast.Expr)] == list(RECIPES.values())
    module.body = [x for x in module.body if not isinstance(x, ast.Expr)]
    exec(compile(module, page.path, "exec"), names := {})
    names["jax_fmha"] = library
    return names


@pytest.mark.parametrize("name", RECIPES)
@pytest.mark.slow_except("gemma")
def test_recipe(name):
    def fused(qkv, **options):
        return dense(*jnp.split(qkv, 3, -2), **options)

    plain = types.SimpleNamespace(attention=dense, qkv_attention=fused, checkpoint_policy=None)
    got, want = (eval(RECIPES[name], definitions(library)) for library in (jax_fmha, plain))
    for part in want:
        ours, theirs = (np.asarray(x[part], np.float32) for x in (got, want))
        # Both round each activation to bfloat16, whose spacing is 2^-8.
        assert 0 < np.linalg.norm(theirs) > 32 * np.linalg.norm(ours - theirs), part
