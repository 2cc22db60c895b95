"""Says which kernels a call to `attention` would run, and why."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from jax_fmha import _extension
from jax_fmha._attention import checks, passes
from jax_fmha._attention.api import attention, paged_attention
from jax_fmha._attention.autodiff import cancellation
from jax_fmha._attention.autodiff.primitives import forward_p
from jax_fmha._attention.cuda import key_center
from jax_fmha._attention.cuda.problem import problem_of
from jax_fmha._attention.operands import primal, shared_axes
from jax_fmha._attention.options import Options


@dataclasses.dataclass(frozen=True)
class Kernel:
    """One launch. `source` is what NVRTC compiles; it holds the tile sizes."""

    name: str
    architecture: str
    blocks: int
    threads: int
    shared_bytes: int
    source: str = dataclasses.field(repr=False)

    def __str__(self) -> str:
        launch = f"{self.blocks} blocks of {self.threads} threads, {self.shared_bytes / 1024:.0f} KiB shared"
        return f"{self.name} for {self.architecture}: {launch}"


@dataclasses.dataclass(frozen=True)
class Explanation:
    """What `explain` found. Print it for a summary."""

    family: str  # "sm90", "warp", or "xla" for plain JAX.
    atom: str | None  # The instruction that multiplies.
    reason: str
    forward: tuple[Kernel, ...] = ()
    backward: tuple[Kernel, ...] = ()

    def __str__(self) -> str:
        lines = [f"{self.family}{f' ({self.atom})' if self.atom else ''}: {self.reason}"]
        lines += [f"  forward   {kernel}" for kernel in self.forward]
        lines += [f"  backward  {kernel}" for kernel in self.backward]
        return "\n".join(lines)


def _device_for(query: Any) -> Any:
    if isinstance(query, jax.Array) and not isinstance(query, jax.core.Tracer) and query.committed:
        return next(iter(query.devices()))
    default = jax.default_device.value  # A device, a platform or None.
    return default if isinstance(default, jax.Device) else jax.local_devices(backend=default)[0]


def _describe(device: Any) -> _extension.Device | None:
    """None for a device that is not an NVIDIA GPU."""
    described = _extension.described_devices()
    if isinstance(device, str) and device.removesuffix("a") in described:
        return described[device.removesuffix("a")]
    if not isinstance(device, jax.Device):
        names = ", ".join(sorted(described, key=lambda name: described[name].compute_capability))
        raise ValueError(f"device must be a jax.Device or one of {names}, but got {device!r}")
    is_cuda = "cuda" in device.client.platform_version
    return _extension.describe_device(device.local_hardware_id) if is_cuda else None


def _kernel(plan: _extension.KernelPlan) -> Kernel:
    return Kernel(*(getattr(plan, field.name) for field in dataclasses.fields(Kernel)))


def _equations(program: Any) -> Iterator[JaxprEqn]:
    for equation in program.eqns:
        yield from _equations(equation.params["jaxpr"]) if "jaxpr" in equation.params else [equation]


def _trace(*args: Any, **kwargs: Any) -> tuple[dict[str, jax.ShapeDtypeStruct], Options]:
    """The forward primitive's operands, by name, and its options."""
    leaves, tree = jax.tree.flatten((args, kwargs))

    def call(arrays: dict[int, jax.Array]) -> Any:
        args, kwargs = jax.tree.unflatten(tree, [arrays.get(i, leaf) for i, leaf in enumerate(leaves)])
        return (paged_attention if "page_table" in kwargs else attention)(*args, **kwargs)

    program = jax.make_jaxpr(call)(
        {i: x for i, x in enumerate(leaves) if isinstance(x, jax.ShapeDtypeStruct)}
    )
    (forward,) = (equation for equation in _equations(program) if equation.primitive is forward_p)
    named = zip(forward.params["given"], forward.invars, strict=True)
    return {name: checks.operand_type(name, x.aval) for name, x in named}, forward.params["options"]


def _backward_kernels(
    arrays: dict[str, jax.ShapeDtypeStruct], options: Options, gpu: _extension.Device
) -> list[_extension.KernelPlan]:
    gradients = [name for name in passes.kernel_gradients(options) if primal(name) in arrays]
    if "bias" in arrays:
        options = dataclasses.replace(options, bias_sums=shared_axes([arrays["bias"]], 2))
    remedies = cancellation.remedies(True, arrays, gradients, options)
    center = dict.fromkeys(remedies.of_keys, arrays["key"])
    kernels = _extension.backward_kernels(problem_of(arrays | center, options, gradients), gpu)
    if remedies.of_keys:
        kernels.insert(0, key_center.kernel(arrays, options, gpu))
    if remedies.shift_pass:
        kernels[:0] = _extension.shift_gradient_kernels(
            problem_of(arrays, options, {"d_scale"} & set(gradients)), gpu
        )
    return kernels


def explain(query: Any, key: Any, value: Any, *args: Any, device: Any = None, **kwargs: Any) -> Explanation:
    """Says which kernels `attention` would run with these arguments, and why. Nothing is compiled or run.

    Args:
        query, key, value: arrays, or `jax.ShapeDtypeStruct`s.
        *args, **kwargs: the other arguments of `attention`, whose arrays may also be given so. The backward
            kernels are those that also give the gradients of a bias, a traced scale and what `score_mod`
            reads. With the keywords `page_table` and `lengths` they are those of `paged_attention`,
            which has only a forward pass.
        device: a `jax.Device`, or the name of a GPU's target, such as `"sm_86"`, which needs no such GPU.
            By default, the one that the query is committed to, or else JAX's default device.

    Raises:
        What `attention` would raise, and ValueError for a forced kernel that the device cannot run.
    """
    gpu = _describe(_device_for(query) if device is None else device)
    operands = [checks.operand_type(*named) for named in (("query", query), ("key", key), ("value", value))]
    arrays, options = _trace(*operands, *args, **kwargs)

    if not options.uses_kernels(gpu is not None) or gpu is None:
        is_wide = arrays["query"].dtype == jnp.float64
        reason = "no kernel takes float64" if is_wide else 'implementation="xla" forces plain JAX'
        return Explanation("xla", None, "the device is not an NVIDIA GPU" if gpu is None else reason)
    if not all(x.size for x in arrays.values()):
        return Explanation("xla", None, "an array is empty, so the results are constants")
    problem = problem_of(arrays, options)
    choice = _extension.dispatch(problem, gpu)
    forward = tuple(map(_kernel, _extension.forward_kernels(problem, gpu)))
    backward = [] if options.page_size else _backward_kernels(arrays, options, gpu)
    return Explanation(choice.family, choice.atom, choice.reason, forward, tuple(map(_kernel, backward)))
