# Builds one Python module, `kernels`, for each target: every CPU instruction set, and CUDA.
# Separate libraries keep one set's instructions out of another's inline functions.
cmake_minimum_required(VERSION 3.24)
set(CMAKE_LINK_DEPENDS_USE_LINKER OFF)  # Zig's linker lacks the option.
project(unihead_ops LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_INTERPROCEDURAL_OPTIMIZATION OFF)  # Or pybind11 tries it out, which is slow with Zig.
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)

if(APPLE)  # Zig's linker crashes on a bundle, and Python loads a dynamic library just as well.
  set(CMAKE_SHARED_MODULE_CREATE_CXX_FLAGS -shared)
endif()

set(UNIHEAD_OUTPUT "${PROJECT_SOURCE_DIR}/unihead_ops/_kernels" CACHE PATH "Where modules go")
option(UNIHEAD_CUDA "Build the CUDA kernels" OFF)

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)

include_directories(csrc)

add_library(bindings OBJECT csrc/bindings/module.cpp)
target_link_libraries(bindings PRIVATE pybind11::headers Python::Module)
target_compile_options(bindings PRIVATE -O2)

function(add_kernels target)
  Python_add_library(${target} MODULE WITH_SOABI ${ARGN} $<TARGET_OBJECTS:bindings>)
  set_target_properties(${target} PROPERTIES
    OUTPUT_NAME kernels LIBRARY_OUTPUT_DIRECTORY "${UNIHEAD_OUTPUT}/${target}")
  # GCC exports a variable template despite hidden visibility, and all targets would share one copy.
  if(CMAKE_SYSTEM_NAME STREQUAL "Linux")
    target_link_options(${target} PRIVATE
      "LINKER:--version-script=${PROJECT_SOURCE_DIR}/csrc/bindings/exports.map")
  endif()
endfunction()

# CUDA comes first, so that its long compilations start first.
if(UNIHEAD_CUDA)
  enable_language(CUDA)
  if(NOT UNIHEAD_ARCHITECTURES)
    # Machine code serves the later cards of its generation. Others compile sm_90's PTX on loading.
    set(UNIHEAD_ARCHITECTURES 75-real 80-real 90)
    if(CMAKE_CUDA_COMPILER_VERSION VERSION_GREATER_EQUAL 12.8)
      list(APPEND UNIHEAD_ARCHITECTURES 100-real 120-real)
    endif()
  endif()
  file(GLOB cuda_sources CONFIGURE_DEPENDS csrc/*/*.cu)
  add_kernels(cuda ${cuda_sources})
  set_target_properties(cuda PROPERTIES
    CUDA_STANDARD 20 CUDA_RUNTIME_LIBRARY Static CUDA_ARCHITECTURES "${UNIHEAD_ARCHITECTURES}")
  target_compile_options(cuda PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr>)
endif()

file(GLOB cpu_sources CONFIGURE_DEPENDS csrc/*/*.cpp)
list(FILTER cpu_sources EXCLUDE REGEX "/csrc/bindings/")

function(add_cpu_kernels target)
  add_kernels(${target} ${cpu_sources})
  # Nothing reads errno or the floating-point flags, and keeping them would stop vectorisation.
  # Infinities and NaN keep their meaning.
  target_compile_options(${target} PRIVATE
    -Wall -ffp-contract=fast -fno-math-errno -fno-trapping-math -fopenmp-simd ${ARGN})
endfunction()

add_cpu_kernels(baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_cpu_kernels(avx2 -mavx2 -mfma)
  add_cpu_kernels(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma -mprefer-vector-width=512)
endif()
