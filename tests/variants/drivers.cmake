# `driver` is linked like the CPU module, so it keeps the same copy of each shared inline function.

file(GLOB case_sources CONFIGURE_DEPENDS tests/variants/*.cpp)
add_library(cases OBJECT ${case_sources})
target_compile_options(cases PRIVATE -O1)

add_executable(driver $<TARGET_OBJECTS:cases>)
link_variants(driver ${TORCHNNX_VARIANTS})

# Apart, since `wide` and avx512 have vector types in common but pass them in different ways.
if("avx512" IN_LIST TORCHNNX_VARIANTS)
  add_executable(wide_driver $<TARGET_OBJECTS:cases>)
  link_variants(wide_driver wide)
  set_target_properties(wide_driver wide_driver_dispatch wide PROPERTIES EXCLUDE_FROM_ALL ON)
endif()
