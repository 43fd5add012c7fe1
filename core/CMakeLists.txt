# One library per layer. A layer links only layers that are defined before it.

slideaug_add_library(base DIRECTORIES base PCH common
  PUBLIC absl::any_invocable absl::cleanup absl::cord absl::flat_hash_map absl::log absl::status
         absl::status_builder absl::status_macros absl::statusor absl::str_format absl::strings
         absl::synchronization absl::time)

slideaug_add_library(api DIRECTORIES api PCH common PUBLIC slideaug_base)

foreach(layer slideaug_base slideaug_api)
  target_include_directories(${layer} SYSTEM PRIVATE "${XXHASH_INCLUDE_DIR}")
endforeach()

if(NOT SLIDEAUG_PROGRAMS)
  return()
endif()

slideaug_add_library(io DIRECTORIES io PCH common
  PUBLIC slideaug_api opencv_core
  PRIVATE HighFive::HighFive liblzf::liblzf nlohmann_json::nlohmann_json opencv_geometry opencv_imgcodecs
          opencv_imgproc openjp2 openslide OpenSSL::Crypto pugixml::pugixml re2::re2 utf8_range::utf8_validity
          utf8proc::utf8proc "${DICOM_LIBRARY}" "${JPEG_LIBRARY}" "${TIFF_LIBRARY}" "${ZIP_LIBRARY}")

slideaug_add_library(transforms DIRECTORIES transforms PCH common
  PUBLIC slideaug_io
  PRIVATE hwy::hwy absl::inlined_vector)

# LibTorch is used from this layer up.
if(NOT SLIDEAUG_CUDA)
  set(disabled_runtime_sources "/core/runtime/cuda/")
endif()
slideaug_add_library(runtime DIRECTORIES runtime EXCLUDE ${disabled_runtime_sources} PCH torch
  PUBLIC slideaug_api libtorch
  PRIVATE re2::re2)

if(NOT SLIDEAUG_ONEDNN)
  set(disabled_ops_sources "/core/ops/(int8|onednn|winograd)[^/]*$")
endif()
slideaug_add_library(ops DIRECTORIES ops EXCLUDE ${disabled_ops_sources} PCH torch
  PUBLIC slideaug_runtime
  PRIVATE hwy::hwy re2::re2)
if(SLIDEAUG_ONEDNN)
  target_compile_definitions(slideaug_ops PRIVATE SLIDEAUG_ONEDNN)
  target_link_libraries(slideaug_ops PRIVATE "${ONEDNN_LIBRARY}")
  # The Winograd transforms pass vector types only to inlined functions, so their ABI does not matter.
  target_compile_options(slideaug_ops PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-Wno-psabi>)
endif()

slideaug_add_library(models DIRECTORIES models PCH torch
  PUBLIC slideaug_ops slideaug_transforms
  PRIVATE cpr::cpr nlohmann_json::nlohmann_json re2::re2)

slideaug_add_library(training DIRECTORIES training PCH torch
  PUBLIC slideaug_models
  PRIVATE nlohmann_json::nlohmann_json re2::re2)

slideaug_add_library(engine DIRECTORIES engine PCH torch PUBLIC slideaug_models)
