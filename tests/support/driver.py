"""Launches any compiled kernel on JAX's arrays, through the CUDA driver."""

import ctypes

import jax


def launch(cubin, name, arrays, blocks, threads, shared_bytes):
    """The kernel's one argument is a struct of pointers to `arrays`. Returns their contents afterwards."""
    driver = ctypes.CDLL("libcuda.so.1")

    def call(function, *arguments):
        status = getattr(driver, function)(*arguments)
        assert status == 0, f"{function} failed with {status}"

    on_device = jax.block_until_ready(jax.device_put(arrays))
    context, module, function = ctypes.c_void_p(), ctypes.c_void_p(), ctypes.c_void_p()
    call("cuDevicePrimaryCtxRetain", ctypes.byref(context), 0)
    call("cuCtxSetCurrent", context)
    call("cuModuleLoadData", ctypes.byref(module), cubin)
    call("cuModuleGetFunction", ctypes.byref(function), module, name.encode())
    pointers = (ctypes.c_uint64 * len(arrays))(*(x.unsafe_buffer_pointer() for x in on_device))
    arguments = (ctypes.c_void_p * 1)(ctypes.addressof(pointers))
    call("cuLaunchKernel", function, blocks, 1, 1, threads, 1, 1, shared_bytes, None, arguments, None)
    call("cuCtxSynchronize")
    return jax.device_get(on_device)
