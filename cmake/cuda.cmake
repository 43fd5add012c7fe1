# Adds CUDA support to slideaug_runtime and slideaug_ops, or defines slideaug_cuda_check. Only those two layers
# see the SLIDEAUG_CUDA macro.

find_package(CUDAToolkit 13 REQUIRED)
file(GLOB_RECURSE kernel_sources CONFIGURE_DEPENDS core/ops/*.cu)

if(SLIDEAUG_CUDA)
  find_library(TORCH_CUDA_LIBRARY torch_cuda ${torch_search_options} REQUIRED)
  find_library(C10_CUDA_LIBRARY c10_cuda ${torch_search_options} REQUIRED)
  target_sources(slideaug_ops PRIVATE ${kernel_sources})
  # nvcc must find these headers before those of any other LibTorch in CMAKE_PREFIX_PATH.
  target_include_directories(slideaug_ops SYSTEM BEFORE PRIVATE "${torch_include_directory}")
  foreach(layer slideaug_runtime slideaug_ops)
    target_compile_definitions(${layer} PRIVATE SLIDEAUG_CUDA)
    target_link_libraries(${layer} PRIVATE "${TORCH_CUDA_LIBRARY}" "${C10_CUDA_LIBRARY}" CUDA::cudart)
  endforeach()
  # The libraries that LibTorch depends on, including the driver, are needed only at run time.
  target_link_options(libtorch INTERFACE "LINKER:--allow-shlib-undefined")
endif()

if(SLIDEAUG_CUDA_CHECK)
  # The sources that a CPU build skips, and those that compile differently with SLIDEAUG_CUDA.
  slideaug_find_sources(cuda_sources core/runtime/cuda)
  slideaug_find_sources(all_sources cli client/trainer core server tests)
  foreach(source IN LISTS all_sources)
    file(STRINGS "${source}" cuda_lines REGEX "^#.*(SLIDEAUG_CUDA|core/ops/kernels/launch\\.h)")
    if(NOT cuda_lines)
      continue()
    elseif(NOT source MATCHES "/core/(ops|runtime)/")
      message(FATAL_ERROR "${source} depends on SLIDEAUG_CUDA, which is defined only in core/runtime and core/ops.")
    endif()
    list(APPEND cuda_sources "${source}")
  endforeach()

  add_library(slideaug_cuda_check OBJECT EXCLUDE_FROM_ALL ${cuda_sources} ${kernel_sources})
  target_link_libraries(slideaug_cuda_check PRIVATE absl::status libtorch CUDA::cudart)
  target_include_directories(slideaug_cuda_check PRIVATE "${PROJECT_SOURCE_DIR}")
  # A CPU build of LibTorch installs the CUDA headers, except the generated c10/cuda/impl/cuda_cmake_macros.h.
  target_compile_definitions(slideaug_cuda_check PRIVATE SLIDEAUG_CUDA C10_CUDA_NO_CMAKE_CONFIGURE_FILE)
  target_compile_options(slideaug_cuda_check PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-Wno-psabi>)
  slideaug_use_precompiled_header(slideaug_cuda_check torch)
endif()
