# Defines the target `libtorch`. LibTorch's CMake package changes global flags and needs a GPU or a full
# CUDA toolkit to configure, so its files are located directly: in SLIDEAUG_TORCH_ROOT if that is set,
# otherwise in CMAKE_PREFIX_PATH.

if(SLIDEAUG_TORCH_ROOT)
  set(torch_search_options PATHS "${SLIDEAUG_TORCH_ROOT}" PATH_SUFFIXES include lib NO_DEFAULT_PATH)
endif()
find_path(TORCH_INCLUDE_DIR ATen/ATen.h ${torch_search_options} REQUIRED)
find_library(TORCH_CPU_LIBRARY torch_cpu ${torch_search_options} REQUIRED)
find_library(C10_LIBRARY c10 ${torch_search_options} REQUIRED)

# A wheel's include directory also has PyTorch's copies of the Protobuf and oneDNN headers, which must not
# shadow ours. Linking only LibTorch's directories also keeps the compiler's arguments independent of
# LibTorch's location, so that ccache shares the objects of sources that do not include it.
set(torch_include_directory "${PROJECT_BINARY_DIR}/libtorch_include")
file(MAKE_DIRECTORY "${torch_include_directory}")
foreach(directory ATen c10 caffe2 fmt torch)
  file(CREATE_LINK "${TORCH_INCLUDE_DIR}/${directory}" "${torch_include_directory}/${directory}" SYMBOLIC)
endforeach()

add_library(libtorch INTERFACE)
target_include_directories(libtorch SYSTEM INTERFACE "${torch_include_directory}")
target_link_libraries(libtorch INTERFACE "${TORCH_CPU_LIBRARY}" "${C10_LIBRARY}")
target_compile_definitions(libtorch INTERFACE AT_PER_OPERATOR_HEADERS)
if(SLIDEAUG_TORCH_ROOT)
  # A wheel's libtorch_cpu exports part of an older std::filesystem. Linking libstdc++ first makes every
  # call use one implementation.
  target_link_options(libtorch INTERFACE "LINKER:-lstdc++")
endif()

# at::parallel_for is inline OpenMP. The flag is global because a precompiled header is valid for only one
# setting of it.
find_package(OpenMP REQUIRED COMPONENTS CXX)
target_link_libraries(libtorch INTERFACE OpenMP::OpenMP_CXX)
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:${OpenMP_CXX_FLAGS}>")
