cmake_minimum_required(VERSION 3.26)
project(jax_fmha LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

# Found without importing jaxlib, which would need its dependencies in working order.
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c
          "import importlib.util; print(importlib.util.find_spec('jaxlib').submodule_search_locations[0])"
  OUTPUT_VARIABLE JAXLIB_DIR OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)

file(GLOB_RECURSE HOST_SOURCES CONFIGURE_DEPENDS cpp/*.cc)
# The handlers run on every call, so they are optimised for speed.
nanobind_add_module(_extension STABLE_ABI NB_STATIC NOMINSIZE ${HOST_SOURCES})
# Reading the standard headers once for several files shortens the build.
set_target_properties(_extension PROPERTIES UNITY_BUILD ON)
target_include_directories(_extension PRIVATE cpp)
target_include_directories(_extension SYSTEM PRIVATE "${JAXLIB_DIR}/include")
target_compile_options(_extension PRIVATE -Wall -Wextra -Wno-missing-field-initializers)
target_link_libraries(_extension PRIVATE ${CMAKE_DL_LIBS} Threads::Threads)

install(TARGETS _extension LIBRARY DESTINATION jax_fmha)
# The kernels ship as source, for NVRTC to compile on first use.
install(DIRECTORY cpp/ DESTINATION jax_fmha/_kernels
        FILES_MATCHING PATTERN "*.h" PATTERN host EXCLUDE PATTERN runtime EXCLUDE)
