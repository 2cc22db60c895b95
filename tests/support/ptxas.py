"""ptxas's report on a kernel. The package's kernel cache keeps only machine code, so this has its own."""

from pathlib import Path

from jax_fmha import _extension
from jax_fmha._core import runtime
from tests.support import caches, plans


def log(kernel, empty_folder, nvrtc=None):
    """Of `kernel.source` for `kernel.architecture`."""
    nvrtc = Path(nvrtc or runtime.nvrtc_library())

    def build(folder):
        binary = plans.compiler(empty_folder, nvrtc=nvrtc).compile(kernel.source, kernel.architecture)
        assert binary.log, f"{empty_folder} already had the kernel"
        caches.assert_unchanged(runtime.KERNEL_SOURCES)
        (folder / "log").write_text(binary.log)

    # The extension has the compiler's flags.
    tools = [caches.content_of(x) for x in (nvrtc, Path(_extension.__file__))]
    inputs = kernel.source, kernel.architecture, caches.content_of(runtime.KERNEL_SOURCES), *tools
    return (caches.folder("ptxas", build, *inputs) / "log").read_text()
