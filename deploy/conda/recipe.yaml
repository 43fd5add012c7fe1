# `make package` builds this recipe. Its versions match deploy/env/build.txt and deploy/env/cpu.txt.
package:
  name: slideaug
  version: 0.4.0

source:
  path: ../..

build:
  script:
    # The package's OpenSlide must take precedence over conda-forge's, if a user installs that too.
    - export LDFLAGS="-Wl,-rpath,$PREFIX/lib/slideaug $LDFLAGS"
    # With this flag the linker does not read MKL, and rejects our weak reference to it.
    - export LDFLAGS="${LDFLAGS//-Wl,--allow-shlib-undefined/}"
    - cmake -S . -B build -G Ninja $CMAKE_ARGS -DCMAKE_BUILD_TYPE=Release -DBUILD_TESTING=OFF -DSLIDEAUG_PYTHON=OFF
      -DCMAKE_PREFIX_PATH="$PREFIX" -DCMAKE_INSTALL_PREFIX="$PREFIX"
      -DOPENSLIDE_LIBRARY="$RECIPE_DIR/../../.env/package/lib/python3.13/site-packages/openslide_bin/libopenslide.so.1"
    - cmake --build build --parallel "$CPU_COUNT" --target slideaug slideaug-trainer
    - cmake --install build --strip

requirements:
  build:
    - cmake 4.4.*
    - gcc_linux-64 16.2.*
    - gxx_linux-64 16.2.*
    - ninja
    - sysroot_linux-64 2.28.*
  host:
    - cli11 2.7.*
    - cpr 1.14.*
    - hdf5 2.2.* nompi*
    - highfive 3.3.*
    - indicators ==2.3
    - inja 3.5.*
    - libabseil 20260526.*
    - libboost-headers 1.91.*
    - libdicom 1.2.*
    - libgrpc ==1.83.1
    - libhwy 1.4.*
    - libjpeg-turbo 3.2.*
    - liblzf 3.6.*
    - libopencv 5.0.*
    - libprotobuf ==7.35.1
    - libtiff 4.7.*
    - libtorch ==2.14.1 cpu_mkl*
    - libutf8proc 2.11.*
    - libzip 1.12.*
    - nlohmann_json 3.12.*
    - onednn 3.13.* omp*
    - openjpeg 2.5.*
    - openslide 4.0.*
    - openssl 3.6.*
    - prometheus-cpp ==1.3.0
    - pugixml 1.15.*
    - re2
    - xxhash 0.8.*
    - zlib 1.3.*
  run:
    - libtorch * cpu_mkl*
    - onednn * omp*
    - prometheus-cpp 1.3.*
  ignore_run_exports:
    # Only their headers are used.
    from_package:
      - openslide
      - xxhash

tests:
  - script:
      - slideaug demo
  - package_contents:
      files:
        - lib/cmake/slideaug/slideaug-config.cmake
        - lib/slideaug/libopenslide.so.1
        - libexec/slideaug-engine
        - libexec/slideaug-inspect

about:
  summary: Online augmentation for computational pathology
  # The second licence is OpenSlide's. share/slideaug/licenses also has those of its dependencies.
  license: Apache-2.0 AND LGPL-2.1-only
  license_file: LICENSE
