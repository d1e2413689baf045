cmake_minimum_required(VERSION 3.24)
project(thesis_ext LANGUAGES CXX)

option(TX_WERROR "Treat compiler warnings as errors" OFF)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
# Link-time optimisation would mix code that was built for different instruction sets.
set(CMAKE_INTERPROCEDURAL_OPTIMIZATION OFF)
set(CMAKE_COMPILE_WARNING_AS_ERROR ${TX_WERROR})
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

include_directories(csrc)
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-fno-math-errno;-fopenmp-simd;-ffp-contract=fast>")

# The CPU kernels: one set of sources, compiled for each instruction set (see csrc/cpu/isa.h).
set(isas baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  list(APPEND isas avx2 avx512)
  set(avx2_flags -mavx2 -mfma)
  set(avx512_flags ${avx2_flags} -mavx512f -mavx512dq -mavx512bw -mavx512vl)
endif()

file(GLOB runtime_sources CONFIGURE_DEPENDS csrc/cpu/*.cpp)
file(GLOB kernel_sources CONFIGURE_DEPENDS csrc/cpu/kernels/*.cpp)
add_library(cpu STATIC ${runtime_sources})
foreach(isa IN LISTS isas)
  add_library(cpu_${isa} OBJECT ${kernel_sources})
  target_compile_definitions(cpu_${isa} PRIVATE TX_ISA=${isa})
  target_compile_options(cpu_${isa} PRIVATE ${${isa}_flags})
  target_link_libraries(cpu PRIVATE cpu_${isa})
endforeach()

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)
file(GLOB binding_sources CONFIGURE_DEPENDS csrc/bindings/*.cpp)
pybind11_add_module(_native NO_EXTRAS ${binding_sources})
target_compile_definitions(_native PRIVATE TX_COMPILER="${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION}")
target_link_libraries(_native PRIVATE cpu)
