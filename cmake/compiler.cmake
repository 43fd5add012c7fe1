# Clang is accepted because libFuzzer and clang-tidy need it.
if(NOT (CMAKE_CXX_COMPILER_ID STREQUAL GNU AND CMAKE_CXX_COMPILER_VERSION VERSION_GREATER_EQUAL 16) AND
   NOT (CMAKE_CXX_COMPILER_ID STREQUAL Clang AND CMAKE_CXX_COMPILER_VERSION VERSION_GREATER_EQUAL 22))
  message(FATAL_ERROR
    "slideaug requires GCC 16 or newer; got ${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION} "
    "(${CMAKE_CXX_COMPILER}). Run `make build`, which installs GCC 16 in .env/, or set CMAKE_CXX_COMPILER.")
endif()

set(CMAKE_CXX_STANDARD 23)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)

if(SLIDEAUG_CUDA OR SLIDEAUG_CUDA_CHECK)
  # The driver compiles the PTX of the last architecture for any later GPU.
  set(CMAKE_CUDA_ARCHITECTURES "75-real;80-real;90" CACHE STRING "The GPU architectures to compile for")
  set(CMAKE_CUDA_STANDARD 20) # The newest that nvcc 13.0 accepts.
  set(CMAKE_CUDA_RUNTIME_LIBRARY None)
  enable_language(CUDA)
  # nvcc has an older host compiler, whose libstdc++ must not be linked.
  unset(CMAKE_CUDA_IMPLICIT_LINK_DIRECTORIES)
  unset(CMAKE_CUDA_IMPLICIT_LINK_LIBRARIES)
endif()

set(cxx_options
  -Wall -Wextra -Wno-missing-field-initializers
  # These let the compiler vectorise sqrtf and floating-point comparisons.
  -fno-math-errno -fno-trapping-math
  # Executables get -fPIC too, because a precompiled header is valid for only one code model.
  -fPIC -fno-semantic-interposition)

# Part of the seed contract. GCC 16's default std::generate_canonical<float> takes the low instead of the
# high bits of a 64-bit engine, which changes the output of every seeded float distribution.
add_compile_definitions(_GLIBCXX_USE_OLD_GENERATE_CANONICAL)

if(SLIDEAUG_SANITIZE)
  list(APPEND cxx_options
    -fsanitize=${SLIDEAUG_SANITIZE} -fno-sanitize-recover=all -fno-omit-frame-pointer
    # GCC cannot compile Abseil's hash tables with these checks. A null dereference still crashes.
    -fno-sanitize=null,nonnull-attribute,returns-nonnull-attribute)
  # Keeps the layout of Abseil's hash tables the same as in its uninstrumented library.
  add_compile_definitions(NDEBUG_SANITIZER)
  add_link_options(-fsanitize=${SLIDEAUG_SANITIZE})
endif()

add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:${cxx_options}>")
