"""`QuantizedWeight`, the pytree that holds a quantized weight."""

import dataclasses
import json
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, NoReturn, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jax_fmha._core.arguments import HOW_TO_USE_QUANTIZED
from jax_fmha._quantized import checks, concatenation
from jax_fmha._quantized.formats.named import BITS_OF_TABLE_SIZE, FORMATS, OWN_TABLE, format_of
from jax_fmha._quantized.io import flat_blocks
from jax_fmha._quantized.layout import Layout


class Stored(NamedTuple):
    """The arrays that give a weight's stored rows. All but the first two may be None."""

    codes: Any
    scales: Any
    offsets: Any = None
    table: Any = None
    zero_points: Any = None
    output_scales: Any = None


ARRAY_FIELDS = (*Stored._fields, "input_order")
# These have a column for each output.
MATRIX_FIELDS = ("codes", "scales", "offsets", "zero_points", "output_scales")
_LEAVE_ARRAYS = (
    "leave a weight's arrays as they are; in jax.tree.map, use an is_leaf that stops at a QuantizedWeight"
)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class QuantizedWeight:
    """A weight `[..., in, out]` as codes and block scales. Make one with `quantize` or `load_checkpoint`.

    It is a pytree, so it passes through `jit`, `vmap` and `scan`. Its arrays may all have the same leading
    dims, for a stack of weights, and `w[i]` is then one of them.

    Attributes:
        codes: uint8 `[..., layout.rows, layout.width]`.
        scales: float16, bfloat16 or float32 `[..., layout.blocks, layout.width]`. For "mxfp4" and "nvfp4"
            they are 8-bit floats, as uint8.
        offsets: like `scales` for "uint8" and "uint4", else None.
        table: float32 `[..., 256]` or `[..., 16]`, or None if the codes are integers or floats.
        zero_points: uint8, shaped like `scales`, or None. An imported "int8" or "int4" weight may have them.
        output_scales: float32 `[..., 1, layout.width]` for "nvfp4", else None.
        input_order: int32 `[..., in]`, the input that each stored row belongs to, or None if they are in
            order. A weight that was imported with "act-order" has it.
        layout: the sizes, which are static.
        format: the format's name, or "table" for a table of the user's own.
        dtype: that of the weight that was quantized, and `dequantize`'s default.
    """

    codes: Array
    scales: Array
    offsets: Array | None
    table: Array | None
    layout: Layout = dataclasses.field(metadata={"static": True})
    format: str = dataclasses.field(metadata={"static": True})
    dtype: np.dtype = dataclasses.field(metadata={"static": True})

    # Fields of `_ExtendedWeight`.
    zero_points = output_scales = input_order = cast(Array | None, None)

    @property
    def shape(self) -> tuple[int, ...]:
        """`(*stack dims, in, out)`."""
        return (*self.codes.shape[:-2], self.layout.inputs, self.layout.outputs)

    @property
    def nbytes(self) -> int:
        """The bytes of all its arrays."""
        return sum(math.prod(x.shape) * x.dtype.itemsize for x in jax.tree.leaves(self))

    def __getitem__(self, index: Any) -> "QuantizedWeight":
        """Indexes the stack's dims as an array's, by slices, or by ints or arrays that may be traced."""
        stack, indices = self.shape[:-2], index if isinstance(index, tuple) else (index,)
        if len(indices) > len(stack):
            raise IndexError(
                f"index must cover only the stack's dims {stack} of a weight of shape {self.shape}, but got "
                f"{index!r}; to index its inputs or outputs, dequantize it first"
            )
        for x, size in zip(indices, stack, strict=False):
            checks.index("index", x, size)
        return jax.tree.map(lambda x: x[indices], self)

    def __rmatmul__(self, _: Any) -> NoReturn:
        raise TypeError(f"a QuantizedWeight is not an array; {HOW_TO_USE_QUANTIZED}")

    @classmethod
    def concatenate(cls, weights: Iterable["QuantizedWeight"]) -> "QuantizedWeight":
        """Joins weights along their outputs, as for a fused QKV projection. No value changes.

        Args:
            weights: with the same format, dtype, block size, inputs, stack dims, table and input order.

        Returns:
            One weight with all their outputs, in order.

        Raises:
            ValueError: if there are none, or they differ in one of those respects.
        """
        if isinstance(weights, QuantizedWeight) or not isinstance(weights, Iterable):
            raise TypeError(
                f"weights must be a list of QuantizedWeights, but got {type(weights).__name__}; call "
                "QuantizedWeight.concatenate([a, b])"
            )
        weights = [checked_weight(f"weights[{i}]", x) for i, x in enumerate(weights)]
        parts = [concatenation.Part(arrays_of(x), x.layout, x.format, x.dtype) for x in weights]
        arrays, layout, format, dtype = concatenation.concatenate(parts)
        return make_weight(layout, format, dtype, **arrays)

    @classmethod
    def from_flat_blocks(
        cls, codes: ArrayLike, scales: ArrayLike, table: ArrayLike, *, shape: Sequence[int], block_size: int
    ) -> "QuantizedWeight":
        """Imports bitsandbytes' layout: flat value `i` is `table[code[i]] * scales[i // block_size]`.

        Args:
            codes: uint8, of any shape. With a table of 16, each byte holds two codes, high nibble first.
            scales: one for each block of the flattened weight. Blocks may straddle its rows.
            table: 256 or 16 values.
            shape: `(out, in)`. The result has the transposed shape, as Flax stores a kernel.
            block_size: 16 or more, or a multiple of `in`.

        Returns:
            A weight `[in, out]` with the same values, in the format `"table"`.

        Raises:
            TypeError: for an argument of the wrong type or dtype.
            ValueError: for a bad shape or value.
        """
        table = checks.table("table", table)
        bits = BITS_OF_TABLE_SIZE[table.size]
        codes, scales, layout = flat_blocks.rearrange(codes, scales, bits, shape, block_size)
        return cls(codes, scales, None, table, layout, OWN_TABLE, np.dtype(np.float32))

    def check(self, name: str = "weight") -> None:
        """Checks that the arrays fit the format and the layout.

        Args:
            name: what an error calls the weight.

        Raises:
            TypeError: for an array that is missing or has the wrong dtype.
            ValueError: for a wrong shape, an unknown format, or an array that the format does not have.
        """
        layout = self.layout
        if self.format not in (allowed := [*FORMATS, OWN_TABLE]):
            raise ValueError(f"{name}.format must be one of {', '.join(allowed)}, but got {self.format!r}")
        format = format_of(self.format, layout.bits)
        if format.bits != layout.bits:
            raise ValueError(
                f"{name}.layout must have {format.bits} bits for {self.format}, but got {layout}"
            )
        per_block = (layout.blocks, layout.width)
        scale_dtypes = checks.FLOAT_DTYPES if format.scale_floats is None else ("uint8",)
        self._check_array(f"{name}.codes", self.codes, (layout.rows, layout.width), ("uint8",))
        self._check_array(f"{name}.scales", self.scales, per_block, scale_dtypes)
        optional = ("input_order", "zero_points") if format.takes_zero_points else ("input_order",)
        for field, shape, dtype in (
            ("offsets", per_block, self.scales.dtype.name),
            ("table", (2**layout.bits,), "float32"),
            ("zero_points", per_block, "uint8"),
            ("output_scales", (1, layout.width), "float32"),
            ("input_order", (layout.inputs,), "int32"),
        ):
            x = getattr(self, field)
            if field in format.arrays or (field in optional and x is not None):
                self._check_array(f"{name}.{field}", x, shape, (dtype,))
            elif x is not None:
                raise ValueError(
                    f"{name}.{field} must be None for {self.format}, but got {type(x).__name__}; "
                    f"{_LEAVE_ARRAYS}"
                )

    def _check_array(self, name: str, x: Any, own_shape: tuple[int, ...], dtypes: tuple[str, ...]) -> None:
        if not hasattr(x, "shape") or not hasattr(x, "dtype"):
            raise TypeError(
                f"{name} must be an array for {self.format}, but got {type(x).__name__}; {_LEAVE_ARRAYS}"
            )
        if x.dtype.name not in dtypes:
            raise TypeError(f"{name} must be {' or '.join(dtypes)}, but got {x.dtype}; {_LEAVE_ARRAYS}")
        if x.shape != (shape := (*self.shape[:-2], *own_shape)):
            raise ValueError(
                f"{name} must have shape {shape} for {self.layout}, but got {x.shape}; {_LEAVE_ARRAYS}"
            )


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class _ExtendedWeight(QuantizedWeight):
    """A weight with one of the rarer arrays. Other weights have no such children, since even a None is part
    of the structure that Orbax and `jax.export` store and compare."""

    zero_points: Array | None = None
    output_scales: Array | None = None
    input_order: Array | None = None


def make_weight(layout: Layout, format: str, dtype: np.dtype, **arrays: Any) -> QuantizedWeight:
    """From any of `ARRAY_FIELDS`."""
    usual = [arrays.pop(field, None) for field in ARRAY_FIELDS[:4]]
    rarer = {field: x for field, x in arrays.items() if x is not None}
    kind: Any = _ExtendedWeight if rarer else QuantizedWeight
    return kind(*usual, layout, format, dtype, **rarer)


def arrays_of(weight: QuantizedWeight) -> dict[str, Any]:
    """Those of `ARRAY_FIELDS` that it has."""
    return {field: x for field in ARRAY_FIELDS if (x := getattr(weight, field)) is not None}


def stored_of(weight: Any) -> Stored:
    """From anything that has these fields."""
    return Stored(*(getattr(weight, field) for field in Stored._fields))


def _static_bytes(static: tuple[Layout, str, np.dtype]) -> bytes:
    layout, format, dtype = static
    return json.dumps({"layout": dataclasses.asdict(layout), "format": format, "dtype": dtype.name}).encode()


def _static_fields(stored: bytes) -> tuple[Layout, str, np.dtype]:
    fields = json.loads(stored)
    return Layout(**fields["layout"]), fields["format"], jnp.dtype(fields["dtype"])


# So that an exported program can take one.
for _kind in (QuantizedWeight, _ExtendedWeight):
    jax.export.register_pytree_node_serialization(
        _kind,
        serialized_name=f"jax_fmha.{_kind.__name__.lstrip('_')}",
        serialize_auxdata=_static_bytes,
        deserialize_auxdata=_static_fields,
    )


def _as_shard(name: str, x: QuantizedWeight) -> QuantizedWeight:
    """Corrects the layout: `shard_map` shards a weight's arrays, but leaves its static fields alone."""
    own, whole = np.shape(x.codes)[-2:], (x.layout.rows, x.layout.width)
    if own == whole or len(own) < 2 or 0 in own or whole[0] % own[0] or whole[1] % own[1]:
        return x
    if x.input_order is not None and own[0] != whole[0]:
        raise ValueError(
            f"{name} must not be sharded along its inputs in shard_map, since its input_order mixes the "
            "shards; shard its outputs, or use Explicit or Auto axes"
        )
    layout = x.layout.checked_shard(name, whole[0] // own[0], whole[1] // own[1])
    padding = [*[(0, 0)] * (x.codes.ndim - 1), (0, layout.width - own[1])]  # A shard has none of its own.
    padded: dict[str, Any] = {
        field: jnp.pad(a, padding)
        for field, a in arrays_of(x).items()
        if field in MATRIX_FIELDS and layout.width > own[1]
    }
    return dataclasses.replace(x, layout=layout, **padded)


def checked_weight(name: str, x: Any) -> QuantizedWeight:
    if not isinstance(x, QuantizedWeight):
        raise TypeError(
            f"{name} must be a QuantizedWeight, such as jax_fmha.quantize gives, but got {type(x).__name__}; "
            "quantize an array first, or multiply by it with @"
        )
    if jax.sharding.get_abstract_mesh().manual_axes:
        x = _as_shard(name, x)
    x.check(name)
    return x
