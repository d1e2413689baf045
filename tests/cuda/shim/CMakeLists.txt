# The CUDA sources, compiled as C++ against this folder's cuda_runtime.h; and sanitized builds of all the kernels.
set_source_files_properties(${cuda_sources} PROPERTIES LANGUAGE CXX)

function(tx_add_test_module name module folder)
  pybind11_add_module(${name} NO_EXTRAS ${ARGN})
  set_target_properties(${name} PROPERTIES OUTPUT_NAME ${module} LIBRARY_OUTPUT_DIRECTORY
                                                                 ${PROJECT_SOURCE_DIR}/build/${folder})
endfunction()

function(tx_add_shim folder)
  tx_add_test_module(${folder}_cuda _cuda ${folder} ${cuda_sources} device.cpp mma.cpp scheduler.cpp
                     $<TARGET_OBJECTS:cuda_bindings>)
  target_include_directories(${folder}_cuda PRIVATE .)
  # Kernels read floats as float4, and their fmaf would be a slow library call without this machine's instructions.
  target_compile_options(${folder}_cuda PRIVATE -Wno-unknown-pragmas -fno-strict-aliasing -march=native ${ARGN})
endfunction()

if(TX_SHIM)
  tx_add_shim(shim -O2)
endif()

if(TX_SANITIZE)
  add_compile_options(-O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all)
  add_link_options(-fsanitize=address,undefined)
  tx_add_shim(sanitized)
  # Sanitizing takes a minute for each instruction set, and is wasted on one that this CPU cannot run.
  include(CheckCXXSourceRuns)
  check_cxx_source_runs([[int main() { return !__builtin_cpu_supports("avx512vl"); }]] runs_avx512)
  if(avx512 IN_LIST isas AND NOT runs_avx512)
    list(REMOVE_ITEM isas avx512)
    set(unsanitized cpu_avx512)
  endif()
  tx_add_cpu_kernels(sanitized_cpu ${isas})
  target_link_libraries(sanitized_cpu PRIVATE ${unsanitized})
  tx_add_test_module(sanitized_native _native sanitized $<TARGET_OBJECTS:bindings>)
  target_link_libraries(sanitized_native PRIVATE sanitized_cpu)
endif()
