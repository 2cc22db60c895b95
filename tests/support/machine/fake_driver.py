"""A libcuda.so.1 that describes one GPU and loads any ELF or PTX, for testing the runtime without a GPU."""

import os
import subprocess

SOURCE = r"""
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static int contexts;
static int setting(const char* name) { return atoi(getenv(name)); }

extern "C" {
int cuInit(unsigned flags) { return flags; }
int cuDriverGetVersion(int* version) { return *version = setting("FAKE_VERSION"), 0; }
int cuDeviceGetCount(int* count) { return *count = 1, 0; }
int cuDeviceGetName(char* name, int room, int device) { return snprintf(name, room, "Fake %d", device), 0; }
int cuDeviceGetAttribute(int* value, int which, int) {
  return *value = which == 75 ? 9 : which == 16 ? 114 : 0, 0;
}
int cuCtxGetId(void*, unsigned long long* id) { return *id = 1, 0; }
int cuCtxGetDevice(int* device) { return *device = 0, !contexts; }
int cuDevicePrimaryCtxRetain(void**, int) { return 0; }
int cuCtxPushCurrent_v2(void*) { return ++contexts, 0; }
int cuCtxPopCurrent_v2(void**) { return --contexts, 0; }
int cuOccupancyMaxPotentialClusterSize(int* size, void*, const void*) { return *size = 4, 0; }
int cuModuleLoadData(void**, const void* image) {
  return memcmp(image, "\177ELF", 4) && memcmp(image, ".version", 8);
}
int cuModuleGetFunction(void**, void*, const char*) { return 0; }
int cuFuncSetAttribute(void*, int, int) { return 0; }
}
"""


def _compile(source, library):
    command = [os.environ.get("CXX", "c++"), "-shared", "-fPIC", "-xc++", "-", "-o", library]
    subprocess.run(command, input=source, text=True, check=True)
    return library


def build(folder):
    return _compile(SOURCE, folder / "libcuda.so.1").parent


def build_nvrtc(folder, version):
    """One that can only tell its version."""
    major, minor = version.split(".")
    source = f'extern "C" int nvrtcVersion(int* a, int* b) {{ return *a = {major}, *b = {minor}, 0; }}'
    return _compile(source, folder / "libnvrtc.so")


def environment(folder, version):
    """For a process whose driver supports this CUDA: major * 1000 + minor * 10."""
    libraries = f"{folder}:{os.environ.get('LD_LIBRARY_PATH', '')}".rstrip(":")
    return os.environ | {"LD_LIBRARY_PATH": libraries, "FAKE_VERSION": str(version), "JAX_PLATFORMS": "cpu"}
