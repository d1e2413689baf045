# The module thesis_ext._cuda. Its bindings include no CUDA header, so the tests' shim links the same objects.
include(${CMAKE_CURRENT_LIST_DIR}/find_cuda.cmake)

file(GLOB cuda_sources CONFIGURE_DEPENDS csrc/cuda/*.cu)
file(GLOB cuda_binding_sources CONFIGURE_DEPENDS csrc/bindings/cuda/*.cpp)
tx_add_bindings(cuda_bindings ${cuda_binding_sources})
string(REPLACE ";" " " built_for "${cuda_architectures}")
set_property(
  SOURCE csrc/bindings/cuda/module.cpp
  PROPERTY COMPILE_DEFINITIONS TX_CUDA_TOOLKIT="${CMAKE_CUDA_COMPILER_VERSION}" TX_CUDA_ARCHITECTURES="${built_for}")

if(no_cuda)
  file(GLOB stale_module ${CMAKE_LIBRARY_OUTPUT_DIRECTORY}/_cuda.*)
  if(stale_module)
    file(REMOVE ${stale_module})
  endif()
  return()
endif()

pybind11_add_module(_cuda NO_EXTRAS ${cuda_sources})
target_link_libraries(_cuda PRIVATE cuda_bindings)
set_target_properties(_cuda PROPERTIES CUDA_STANDARD 17 CUDA_RUNTIME_LIBRARY Static CUDA_VISIBILITY_PRESET hidden)
# The static runtime's symbols stay private, so they never mix with those of the runtime that PyTorch loads.
target_link_options(_cuda PRIVATE LINKER:--exclude-libs,ALL)
# Clang would report each unused function of cuda_fp16.h, which nvcc hands it as if it were our code.
target_compile_options(_cuda PRIVATE --threads=0 -Xcompiler=-Wall,-Wextra,-Wno-unused-function)
if(TX_WERROR)
  target_compile_options(_cuda PRIVATE -Xptxas=--warn-on-spills,--warn-on-local-memory-usage,--warning-as-error)
endif()
