"""What `explain` gives for any operation, and how it finds the device and the call."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import JaxprEqn, Primitive

from jax_fmha import _extension
from jax_fmha._core.custom_call import equations

# GPU models that match one of the planner's device descriptions.
_MODELS = {
    "V100": "sm_70",
    "T4": "sm_75",
    "A100": "sm_80",
    "H100": "sm_90",
    "H200": "sm_90",
    "B200": "sm_100",
}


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
    """What `explain` found. Print it for a summary.

    Attributes:
        family: the kernel family: `"sm90"` for Hopper's own, `"warp"` for any GPU, or `"xla"` for plain JAX.
        atom: the matrix instruction that the kernels use, or None for plain JAX.
        reason: why they were chosen.
        forward: the forward pass's kernel launches. Each has a `name`, an `architecture`, its numbers of
            `blocks`, `threads` and `shared_bytes`, and the `source` that is compiled.
        backward: likewise, for the backward pass.
    """

    family: str
    atom: str | None
    reason: str
    forward: tuple[Kernel, ...] = ()
    backward: tuple[Kernel, ...] = ()

    def __str__(self) -> str:
        lines = [f"{self.family}{f' ({self.atom})' if self.atom else ''}: {self.reason}"]
        lines += [f"  forward   {kernel}" for kernel in self.forward]
        lines += [f"  backward  {kernel}" for kernel in self.backward]
        return "\n".join(lines)


def device_for(x: Any) -> Any:
    if isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer) and x.committed:
        return next(iter(x.devices()))
    default = jax.default_device.value  # A device, a platform or None.
    return default if isinstance(default, jax.Device) else jax.local_devices(backend=default)[0]


def named_gpus() -> dict[str, _extension.Device]:
    """By target, from the oldest, and then by model."""
    targets = dict(sorted(_extension.described_devices().items(), key=lambda x: x[1].compute_capability))
    return targets | {model: targets[target] for model, target in _MODELS.items()}


def describe(device: Any) -> _extension.Device | None:
    """None for a device that is not an NVIDIA GPU."""
    if isinstance(device, jax.Device):
        is_cuda = "cuda" in device.client.platform_version
        return _extension.describe_device(device.local_hardware_id) if is_cuda else None
    described = named_gpus()
    if not isinstance(device, str) or device.removesuffix("a") not in described:
        raise ValueError(f"device must be a jax.Device or one of {', '.join(described)}, but got {device!r}")
    return described[device.removesuffix("a")]


def kernels_of(plans: list[_extension.DryRun]) -> tuple[Kernel, ...]:
    names = [field.name for field in dataclasses.fields(Kernel)]
    return tuple(Kernel(*(getattr(x, name) for name in names)) for plan in plans for x in plan.kernels)


def traced_call(primitive: Primitive, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> JaxprEqn:
    """The function's one use of the primitive. Any array among its arguments may be a ShapeDtypeStruct."""
    leaves, tree = jax.tree.flatten((args, kwargs))

    def call(arrays: dict[int, jax.Array]) -> Any:
        args, kwargs = jax.tree.unflatten(tree, [arrays.get(i, leaf) for i, leaf in enumerate(leaves)])
        return function(*args, **kwargs)

    program = jax.make_jaxpr(call)(
        {i: x for i, x in enumerate(leaves) if isinstance(x, jax.ShapeDtypeStruct)}
    )
    (found,) = (equation for equation in equations(program) if equation.primitive is primitive)
    return found
