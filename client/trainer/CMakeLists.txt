# The trainer requests augmentation only through the client library and never links the engine.

# A template follows those that it includes.
set(TEMPLATE_ENTRIES "")
foreach(name page.css plot.html breakdown.html summary.html design.html results.html terms.html
    settings.html page.html)
  file(READ report/templates/${name} text)
  string(APPEND TEMPLATE_ENTRIES "{\"${name}\", R\"template(${text})template\"},\n")
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS report/templates/${name})
endforeach()
configure_file(report/page_template.h.in report/page_template.h @ONLY)

# The directories that do not use LibTorch.
slideaug_add_library(trainer_analysis DIRECTORIES cohort report stats tables PCH common
  PUBLIC slideaug_io
  PRIVATE pantor::inja re2::re2)
target_include_directories(slideaug_trainer_analysis PRIVATE "${PROJECT_BINARY_DIR}")
target_include_directories(slideaug_trainer_analysis SYSTEM PRIVATE "${BOOST_INCLUDE_DIR}")
target_compile_definitions(slideaug_trainer_analysis PRIVATE BOOST_MATH_STANDALONE)

slideaug_add_library(trainer DIRECTORIES experiment mil tiles PCH torch
  PUBLIC slideaug_command_line slideaug_trainer_analysis slideaug_training
  PRIVATE nlohmann_json::nlohmann_json re2::re2)

add_executable(slideaug-trainer main.cc)
target_link_libraries(slideaug-trainer PRIVATE slideaug_trainer)
slideaug_use_precompiled_header(slideaug-trainer common)
