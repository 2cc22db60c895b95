"""The attention layer for nnx."""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import DTypeLike

from jax_fmha.flax import _attention, _variables
from jax_fmha.flax._multi_head import kv_cache
from jax_fmha.flax._multi_head import options as call_options
from jax_fmha.flax._multi_head.kv_cache import KVCache
from jax_fmha.flax._multi_head.options import Options, Results


class MultiHeadAttention(nnx.MultiHeadAttention):
    """`nnx.MultiHeadAttention` on fused attention, whose calls also take the options of `jax_fmha.attention`.

    It has the arguments, parameters and cache of Flax's layer, so each loads the other's checkpoints.

    Args:
        *args: those of `nnx.MultiHeadAttention`. Set `dtype=jnp.bfloat16` for the fast kernels.
        attention_fn: gets the projected query, key and value, Flax's keywords and the call's options. Use
            `make_attention_fn` to fix options for every call. To add rotary embeddings, wrap
            `jax_fmha.flax.attention_fn`. In decode mode a wrapper gets the whole cache, and must name the
            argument `query_offset`, which is the first query's position.
        precision: as in Flax, or `"8bit"` as in `jax_fmha.attention`, which leaves the projections alone.
        **kwargs: those of `nnx.MultiHeadAttention`.

    Example:
        ```python
        layer = MultiHeadAttention(8, 512, dtype=jnp.bfloat16, decode=False, rngs=nnx.Rngs(0))
        y = layer(x, is_causal=True, segment_ids=segment_ids)
        ```
    """

    def __init__(
        self,
        *args: Any,
        attention_fn: Callable[..., Array] = _attention.attention_fn,
        precision: Any = None,
        **kwargs: Any,
    ) -> None:
        kwargs["precision"] = call_options.projections_precision(precision)
        super().__init__(*args, attention_fn=attention_fn, **kwargs)
        self.precision = precision

    def __call__(
        self,
        inputs_q: Array,
        inputs_k: Array | None = None,
        inputs_v: Array | None = None,
        *,
        mask: Array | None = None,
        deterministic: bool | None = None,
        rngs: nnx.Rngs | nnx.RngStream | None = None,
        sow_weights: bool = False,
        decode: bool | None = None,
        out_sharding: Any = None,
        qkv_sharding: Any = None,
        **options: Any,
    ) -> Any:
        """Projects the inputs, attends, and projects the result.

        In decode mode it appends the `T` new tokens to the cache that `init_cache` made, and attends causally
        over the filled part. `T` may be a whole prompt. A call past the cache's end raises `ValueError`, or
        under `jit` gives NaN.

        Args:
            inputs_q: `[..., T, features]`.
            inputs_k: `[..., S, features]`; `inputs_q` by default.
            inputs_v: `[..., S, features]`; `inputs_k` by default.
            mask: broadcasts to `[..., N, T, S]`; nonzero keeps a key. In decode mode `S` is the cache's.
            deterministic: turns dropout off. By default, the layer's attribute decides.
            rngs: for dropout; the layer's own by default.
            sow_weights: needs Flax's own `attention_fn`, since fused attention never stores the weights.
            decode: whether to use the cache. By default, the layer's attribute decides.
            out_sharding: the output's sharding, as in Flax.
            qkv_sharding: the projections' sharding, as in Flax.
            **options: those of `jax_fmha.attention`, such as `is_causal`, `segment_ids` or `sinks`, except
                `layout` and those of dropout. An array may be an `nnx.Variable`. In decode mode the cache
                gives the offset and the lengths, and `segment_ids` cover the cache's whole length.

        Returns:
            The output, `[..., T, out_features]`. With `return_residual` or `return_max_score`, a tuple of it
                and those results.

        Raises:
            TypeError: for an unknown option, or one of the wrong type.
            ValueError: for a bad shape, or if `decode` or a needed `deterministic` is set nowhere.
        """
        options = call_options.checked(options)
        decode = self._setting("decode", decode)
        query, key, value = self._projected(inputs_q, inputs_k, inputs_v, qkv_sharding)
        keywords = {
            "mask": mask,
            "dtype": self.dtype,
            "precision": self.precision,
            "module": self if sow_weights else None,
            **self._dropout(deterministic, rngs),
            **_variables.readable(options),
        }
        if decode:
            heads, *others = self._decode(query, key, value, keywords)
        else:
            heads, *others = call_options.attend(self.attention_fn, (query, key, value), keywords)
        output = self.out(heads, out_sharding=out_sharding)
        return (output, *others) if others else output

    def init_cache(self, input_shape: Sequence[int], dtype: DTypeLike | None = None) -> None:
        """Makes an empty KV cache for decode mode.

        Args:
            input_shape: `[..., max_length, features]`.
            dtype: of the cache, and so of attention in decode mode. By default the layer's `dtype`, or
                float32 if it has none.
        """
        given = self.dtype if dtype is None else dtype
        super().init_cache(input_shape, jnp.float32 if given is None else given)

    def _setting(self, name: str, given: bool | None) -> bool:
        if given is None and (given := getattr(self, name)) is None:
            raise ValueError(f"{name} is not set; give {name}=True or False to the layer or to the call")
        return given

    def _projected(
        self, inputs_q: Array, inputs_k: Array | None, inputs_v: Array | None, sharding: Any
    ) -> tuple[Array, Array, Array]:
        if inputs_k is None and inputs_v is not None:
            raise ValueError("inputs_v needs inputs_k; if one array is both, give it as inputs_k")
        if inputs_q.shape[-1] != self.in_features:
            raise ValueError(
                f"inputs_q must have shape [..., T, {self.in_features}], but got {inputs_q.shape}; check the "
                "layer's in_features"
            )
        inputs_k = inputs_q if inputs_k is None else inputs_k
        query, key = self.query(inputs_q, out_sharding=sharding), self.key(inputs_k, out_sharding=sharding)
        if self.query_ln is not None and self.key_ln is not None and self.normalize_qk:
            query, key = self.query_ln(query), self.key_ln(key)
        return query, key, self.value(inputs_k if inputs_v is None else inputs_v, out_sharding=sharding)

    def _dropout(self, deterministic: bool | None, rngs: nnx.Rngs | nnx.RngStream | None) -> dict[str, Any]:
        drops = self.dropout_rate > 0 and not self._setting("deterministic", deterministic)
        stream = self.rngs if rngs is None else rngs
        key = None
        if drops:
            if stream is None:
                raise ValueError("dropout needs a key, and the layer has keep_rngs=False; give the call rngs")
            key = stream.dropout() if isinstance(stream, nnx.Rngs) else stream()
        return {
            "deterministic": not drops,
            "dropout_rate": self.dropout_rate,
            "dropout_rng": key,
            "broadcast_dropout": self.broadcast_dropout,
        }

    def _decode(self, query: Array, key: Array, value: Array, keywords: Options) -> Results:
        kv_cache.check(self.attention_fn, query, key, keywords)
        variables = [getattr(self, name) for name in KVCache._fields]
        if any(x is None for x in variables):
            raise ValueError(
                "decode mode needs a cache; call init_cache((*batch, max_length, features)) first"
            )
        cache = KVCache(*(x[...] for x in variables)).appended(key, value)
        results = cache.attend(self.attention_fn, query, keywords)
        for variable, array in zip(variables, cache, strict=True):  # Last, so that an error leaves no trace.
            variable[...] = array
        return results
