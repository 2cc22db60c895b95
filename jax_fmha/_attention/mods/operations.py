"""JAX's elementwise primitives, in terms of the operations of cpp/attention/mods/operations.h."""

import functools
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
from jax import lax
from jax.extend import source_info_util

from jax_fmha._attention.mods.code import BOOL, FLOAT32, TYPE_NAMES, Code, Scalar, is_float


def refuse(role: str, what: str, source: Any) -> NoReturn:
    raise TypeError(
        f"{role} uses {what}, at {source_info_util.summarize(source)}, which cannot be compiled into "
        f"attention. "
        "It can use arithmetic, comparisons, logic, `where`, casts, the usual math functions and indexing; "
        "anything else must not depend on its arguments"
    )


def _plain(name: str, dtype: Any = None) -> Callable[..., Scalar]:
    return lambda code, *operands: code(dtype or operands[-1].dtype, name, *operands)


sub, minimum, maximum, select = map(_plain, ("sub", "min", "max", "select"))
bit_and, bit_or, _bit_xor = map(_plain, ("bit_and", "bit_or", "bit_xor"))
less, less_equal, equal = (_plain(name, BOOL) for name in ("lt", "le", "eq"))


def add(code: Code, a: Scalar, b: Scalar) -> Scalar:
    """FMAs are formed here and never by NVRTC, which might contract forward and backward differently."""
    if code.symbolic_zero in (a, b):
        return b if a == code.symbolic_zero else a
    for product, other in ((a, b), (b, a)):
        if a.dtype == FLOAT32 and code.lines[product.line][0] == "mul":
            return code(FLOAT32, "fma", *code.lines[product.line][1:], other)
    return code(a.dtype, "add", a, b)


def mul(code: Code, a: Scalar, b: Scalar) -> Scalar:
    if code.symbolic_zero in (a, b):
        return code.symbolic_zero
    for factor, other in ((a, b), (b, a)):
        if code.constants.get(factor) == 1:
            return other
    return code(a.dtype, "mul", a, b)


def convert(code: Code, x: Scalar, new_dtype: Any) -> Scalar:
    if x in code.constants and (is_float(new_dtype) or x.dtype != FLOAT32):
        return code.constant(code.constants[x], new_dtype)
    held = FLOAT32 if is_float(new_dtype) else np.dtype(new_dtype)
    if held == FLOAT32 and x in code.distances:  # Float `abs` is free; integer `abs` costs an instruction.
        return _absolute(code, convert(code, code.distances[x], FLOAT32))
    return x if held == x.dtype else code(held, "convert", TYPE_NAMES[held.name], x)


def _negative(code: Code, x: Scalar) -> Scalar:
    if x == code.symbolic_zero:
        return x
    return code(FLOAT32, "neg", x) if x.dtype == FLOAT32 else sub(code, code.constant(0, x.dtype), x)


def _subtract(code: Code, a: Scalar, b: Scalar) -> Scalar:
    if b == code.symbolic_zero:
        return a
    name, *factors = code.lines[b.line]
    if a.dtype == FLOAT32 and name == "mul":
        return code(FLOAT32, "fma", code(FLOAT32, "neg", factors[0]), factors[1], a)
    return sub(code, a, b)


def _divide(code: Code, a: Scalar, b: Scalar) -> Scalar:
    if a == code.symbolic_zero:
        return a
    if a.dtype == FLOAT32 and 1e-30 < abs(code.constants.get(b, 0)) < 1e30:  # As XLA does.
        return mul(code, a, code.constant(np.float32(1) / code.constants[b], FLOAT32))
    return code(a.dtype, "score_div" if a.dtype == FLOAT32 and code.depends_on_score(a) else "div", a, b)


def _reciprocal(code: Code, x: Scalar) -> Scalar:
    return code(FLOAT32, "div", code.constant(1, FLOAT32), x)


def _absolute(code: Code, x: Scalar) -> Scalar:
    if x.dtype == FLOAT32:
        return code(FLOAT32, "abs", x)
    result, (name, *operands) = maximum(code, x, _negative(code, x)), code.lines[x.line]
    if name == "sub" and set(operands) <= set(code.inputs.values()):
        code.distances[result] = x
    return result


def _sign(code: Code, x: Scalar) -> Scalar:
    zero, one, minus_one = (code.constant(value, x.dtype) for value in (0, 1, -1))
    return select(code, less(code, zero, x), select(code, less(code, x, zero), x, minus_one), one)


def _bit_not(code: Code, x: Scalar) -> Scalar:
    return _bit_xor(code, x, code.constant(-1, x.dtype))


def _integer_power(code: Code, x: Scalar, y: int) -> Scalar:
    result = code.constant(1, x.dtype)
    for bit in f"{abs(y):b}":
        result = mul(code, result, result)
        result = mul(code, result, x) if bit == "1" else result
    return _reciprocal(code, result) if y < 0 else result


def _select_n(code: Code, which: Scalar, *cases: Scalar) -> Scalar:
    result = cases[0]
    for i, case in enumerate(cases[1:], 1):
        chosen = which if which.dtype == BOOL else less_equal(code, code.constant(i, which.dtype), which)
        result = select(code, chosen, result, case)
    return result


def _logistic(code: Code, x: Scalar) -> Scalar:
    return _reciprocal(code, add(code, code.constant(1, FLOAT32), code(FLOAT32, "exp", _negative(code, x))))


def _one_minus_square(code: Code, x: Scalar) -> Scalar:
    return _subtract(code, code.constant(1, FLOAT32), mul(code, x, x))


def _round(code: Code, x: Scalar, rounding_method: Any) -> Scalar:
    return code(FLOAT32, "round" if rounding_method == lax.RoundingMethod.AWAY_FROM_ZERO else "rint", x)


def _polynomial(code: Code, x: Scalar, *coefficients: Scalar) -> Scalar:
    return functools.reduce(lambda total, c: add(code, mul(code, total, x), c), reversed(coefficients))


def _reinterpret(code: Code, x: Scalar, new_dtype: Any) -> Scalar:
    if FLOAT32 not in (x.dtype, new_dtype):
        return convert(code, x, new_dtype)
    return code(new_dtype, "bit_cast", TYPE_NAMES[np.dtype(new_dtype).name], x)


_SAME_NAME = (
    "rem", "min", "max", "shift_left", "shift_right_arithmetic", "shift_right_logical", "floor", "ceil",
    "sqrt", "cbrt", "exp", "exp2", "expm1", "log", "log2", "log1p", "erf", "erfc",
    "sin", "cos", "tan", "asin", "acos", "atan", "atan2", "sinh", "cosh", "asinh", "acosh", "atanh",
)  # fmt: skip

# Each takes the code, the operands, and those of the primitive's parameters that are in `PARAMETERS`.
PARAMETERS = "new_dtype", "y", "rounding_method"
ELEMENTWISE: dict[str, Callable[..., Scalar]] = {
    **{name: _plain(name) for name in _SAME_NAME},
    **dict.fromkeys(("copy", "stop_gradient", "name"), lambda code, x: x),
    **{"add": add, "add_any": add, "sub": _subtract, "mul": mul, "div": _divide, "neg": _negative},
    **{"abs": _absolute, "sign": _sign, "and": bit_and, "or": bit_or, "xor": _bit_xor, "not": _bit_not},
    **{"lt": less, "le": less_equal, "eq": equal, "select_n": _select_n},
    "convert_element_type": convert,
    "bitcast_convert_type": _reinterpret,
    "polynomial": _polynomial,
    "fmuladd": lambda code, a, b, c: add(code, mul(code, a, b), c),
    **{"integer_pow": _integer_power, "square": functools.partial(_integer_power, y=2), "round": _round},
    **{"logistic": _logistic, "one_minus_square": _one_minus_square},
    "gt": lambda code, a, b: less(code, b, a),
    "ge": lambda code, a, b: less_equal(code, b, a),
    "ne": lambda code, a, b: _bit_not(code, equal(code, a, b)),
    "clamp": lambda code, low, x, high: minimum(code, maximum(code, x, low), high),
    "is_finite": lambda code, x: less(code, _absolute(code, x), code.constant(np.inf, FLOAT32)),
    "pow": lambda code, x, y: code(FLOAT32, "pow", x, convert(code, y, FLOAT32)),
    "rsqrt": lambda code, x: _reciprocal(code, code(FLOAT32, "sqrt", x)),
    "tanh": lambda code, x: code(FLOAT32, "score_tanh" if code.depends_on_score(x) else "tanh", x),
}
