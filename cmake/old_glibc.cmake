# Links the installed binaries against SLIDEAUG_LINK_SYSROOT, so that they run on its glibc. They are
# still compiled with the compiler's own sysroot, so that ccache shares their objects with other presets.

add_library(slideaug_old_glibc OBJECT "${CMAKE_CURRENT_LIST_DIR}/old_glibc.c")
target_compile_options(slideaug_old_glibc PRIVATE "--sysroot=${SLIDEAUG_LINK_SYSROOT}" -fPIC -fvisibility=hidden)
# glibc 2.34 merged these libraries into libc.
target_link_libraries(slideaug_old_glibc INTERFACE dl pthread rt)
target_link_options(slideaug_old_glibc INTERFACE "--sysroot=${SLIDEAUG_LINK_SYSROOT}")

foreach(target slideaug slideaug-engine slideaug-inspect slideaug-trainer slideaug_native)
  target_link_libraries(${target} PRIVATE slideaug_old_glibc)
endforeach()
