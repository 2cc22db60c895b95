"""What tests ask of the CUDA driver itself: to launch any compiled kernel, and how much memory is in use."""

import ctypes

import jax


def _call(function, *arguments):
    status = getattr(ctypes.CDLL("libcuda.so.1"), function)(*arguments)
    assert status == 0, f"{function} failed with {status}"


def _enter_xlas_context():
    context = ctypes.c_void_p()
    _call("cuDevicePrimaryCtxRetain", ctypes.byref(context), 0)
    _call("cuCtxSetCurrent", context)


def used_bytes():
    """On the first GPU, by all processes. JAX must have started."""
    free, total = ctypes.c_size_t(), ctypes.c_size_t()
    _enter_xlas_context()
    _call("cuMemGetInfo_v2", ctypes.byref(free), ctypes.byref(total))
    return total.value - free.value


def launch(cubin, name, arrays, blocks, threads, shared_bytes):
    """The kernel's one argument is a struct of pointers to `arrays`. Returns their contents afterwards."""
    on_device = jax.block_until_ready(jax.device_put(arrays))
    module, function = ctypes.c_void_p(), ctypes.c_void_p()
    _enter_xlas_context()
    _call("cuModuleLoadData", ctypes.byref(module), cubin)
    _call("cuModuleGetFunction", ctypes.byref(function), module, name.encode())
    pointers = (ctypes.c_uint64 * len(arrays))(*(x.unsafe_buffer_pointer() for x in on_device))
    arguments = (ctypes.c_void_p * 1)(ctypes.addressof(pointers))
    _call("cuLaunchKernel", function, blocks, 1, 1, threads, 1, 1, shared_bytes, None, arguments, None)
    _call("cuCtxSynchronize")
    return jax.device_get(on_device)
