import enum
import os
from collections.abc import Mapping, Sequence
from typing import Any

FORCIBLE_NAMES: list[str]
UNLIMITED_WINDOW: int
MAX_LENGTH: int
PAGE_SIZE_STEP: int
MOST_SHORT_QUERIES: int
MOST_SPLIT_BYTES: int

class DType(enum.Enum):
    float16 = 0
    bfloat16 = 1
    float32 = 2
    float64 = 3
    int8 = 4
    int32 = 5

class Device:
    compute_capability: int
    multiprocessors: int
    shared_bytes_per_block: int
    l2_bytes: int
    largest_cluster: int
    def __init__(
        self,
        compute_capability: int,
        multiprocessors: int,
        shared_bytes_per_block: int,
        l2_bytes: int,
        largest_cluster: int = 8,
    ) -> None: ...

class PairShape:
    def __init__(self, batches: int = 0, heads: int = 1, queries: int = 1, keys: int = 1, /) -> None: ...

class ModCode:
    def __init__(self, score: str, slope: str, gradients: str, mask: str) -> None: ...

class ExtraShapes:
    def __init__(
        self,
        window_left: int = ...,
        window_right: int = ...,
        bounds: bool = False,
        segments: bool = False,
        softcap: bool = False,
        alibi: bool = False,
        sinks: bool = False,
        dropout: bool = False,
        mask: PairShape = ...,
        bias: PairShape = ...,
        bias_dtype: DType = ...,
        bias_gradient: bool = False,
        page_size: int = 0,
        mods: ModCode = ...,
        traced_scale: bool = False,
        centers_keys: bool = False,
        scale_gradient: bool = False,
        key_flags: bool = False,
    ) -> None: ...

class AttentionProblem:
    def __init__(
        self,
        dtype: DType,
        batches: int,
        queries: int,
        keys: int,
        query_heads: int,
        key_heads: int,
        head_dim: int,
        value_dim: int,
        causal: bool,
        reproducible: bool,
        full_precision: bool,
        forced: str,
        extras: ExtraShapes = ...,
        shares_operands: bool = False,
        batch_runs: int = 0,
    ) -> None: ...
    def check_supported(self) -> None: ...

class ProductProblem:
    def __init__(
        self,
        dtype: DType,
        batches: int,
        tokens: int,
        depth: int,
        results: int,
        bits: int,
        has_table: bool,
        has_offsets: bool,
        scale_dtype: DType,
        block_size: int,
        skew: int,
        transposed: bool,
        forced: str,
        batch_runs: int = 0,
    ) -> None: ...

class Choice:
    family: str
    atom: str
    reason: str

class KernelPlan:
    name: str
    source: str
    architecture: str
    blocks: int
    threads: int
    shared_bytes: int

class BackwardBuffers:
    parts: int
    scratch_bytes: int

class DenseProblem:
    def __init__(
        self,
        *dtypes_and_sizes: DType | int,
        transpose_a: bool,
        transpose_b: bool,
        full_precision: bool,
        forced: str,
    ) -> None: ...
    def check_supported(self) -> None: ...

class CompilerPaths:
    def __init__(
        self, nvrtc: str | os.PathLike[str], headers: str | os.PathLike[str], cache: str | os.PathLike[str]
    ) -> None: ...

class CachePolicy:
    most_bytes: int
    required: bool
    def __init__(self, most_bytes: int = ..., required: bool = False) -> None: ...

class CacheContents:
    entries: int
    bytes: int
    untrusted: int

class DiskCache:
    def __init__(self, directory: str | os.PathLike[str], most_bytes: int) -> None: ...
    def check_writable(self) -> None: ...
    def contents(self) -> CacheContents: ...
    def clear(self) -> None: ...

class Nvrtc:
    identity: str
    def check_target(self, architecture: str, /) -> None: ...
    def check_driver(self, version: int, /) -> None: ...

class ArrayType:
    def __init__(self, dims: Sequence[int], value_bytes: int, dtype: DType | None) -> None: ...

class Binary:
    cubin: bytes
    log: str
    from_disk: bool

class Compiler:
    nvrtc: Nvrtc
    def __init__(self, paths: CompilerPaths, policy: CachePolicy = ...) -> None: ...
    def compile(self, source: str, architecture: str) -> Binary: ...

def batch_runs(own: Sequence[int], batch: Sequence[int], /) -> int: ...
def described_devices() -> dict[str, Device]: ...
def driver_version() -> int: ...
def device_names() -> list[str]: ...
def describe_device(device: int, /) -> Device: ...
def largest_cluster(device: int, /) -> int: ...
def dispatch(problem: AttentionProblem, device: Device, /) -> Choice: ...
def backward_buffers(problem: AttentionProblem, /) -> BackwardBuffers: ...
def forward_scratch_bytes(problem: AttentionProblem, /) -> int: ...
def forward_kernels(problem: AttentionProblem, device: Device, /) -> list[KernelPlan]: ...
def key_center_kernel(
    dtype: DType, heads: int, head_dim: int, keys: int, device: Device, /
) -> KernelPlan: ...
def shift_gradient_kernels(problem: AttentionProblem, device: Device, /) -> list[KernelPlan]: ...
def backward_kernels(problem: AttentionProblem, device: Device, /) -> list[KernelPlan]: ...
def product_scratch_bytes(problem: ProductProblem, /) -> int: ...
def product_kernels(problem: ProductProblem, device: Device, /) -> list[KernelPlan]: ...
def set_compiler_paths(paths: CompilerPaths, /) -> None: ...
def set_cache_policy(policy: CachePolicy, /) -> None: ...
def load_kernel(source: str, architecture: str, name: str, /) -> None: ...
def dense_kernel(problem: DenseProblem, device: Device) -> KernelPlan: ...
def handlers() -> dict[str, dict[str, Any]]: ...
def kernels_of_call(
    target: str,
    operands: Sequence[ArrayType],
    results: Sequence[ArrayType],
    attributes: Mapping[str, bool | int | float | str],
    device: Device,
    /,
) -> list[KernelPlan]: ...
