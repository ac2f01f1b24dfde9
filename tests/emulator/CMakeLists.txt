# The real CUDA kernels and bindings, compiled for the host against the headers in include/.
cmake_minimum_required(VERSION 3.24)
project(emulator LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)

set(csrc "${PROJECT_SOURCE_DIR}/../../csrc")
include_directories(include . "${csrc}")

# Never sanitized: AddressSanitizer cannot follow the scheduler from stack to stack.
add_library(host OBJECT "${csrc}/bindings/module.cpp" scheduler.cpp settings.cpp)
target_link_libraries(host PRIVATE pybind11::headers Python::Module)
set_source_files_properties(scheduler.cpp PROPERTIES COMPILE_OPTIONS "-O2;-fcf-protection=none")

file(GLOB kernels CONFIGURE_DEPENDS "${csrc}/*/*.cu" planted.cu)
set_source_files_properties(${kernels} PROPERTIES LANGUAGE CXX)

function(add_emulator target)
  Python_add_library(${target} MODULE WITH_SOABI ${kernels} $<TARGET_OBJECTS:host>)
  set_target_properties(${target} PROPERTIES OUTPUT_NAME kernels LIBRARY_OUTPUT_DIRECTORY ${target})
  target_compile_options(${target} PRIVATE -fno-strict-aliasing -Wall -Wno-unknown-pragmas ${ARGN})
endfunction()

add_emulator(plain -O2)

set(sanitizers -fsanitize=address,alignment,bounds,float-cast-overflow
  -fsanitize=signed-integer-overflow,integer-divide-by-zero)
add_emulator(sanitized -O1 -g1 ${sanitizers} -fno-sanitize-recover=all)
target_link_options(sanitized PRIVATE ${sanitizers})
