# The CUDA module's sources as host C++: the `_emulated` module, and `faults` for its own tests.

option(TORCHNNX_SANITIZE "Build the emulator with AddressSanitizer and UBSan" ON)

add_library(emulator STATIC tests/emulator/emulator.cpp tests/emulator/fiber.cpp)
target_include_directories(emulator BEFORE PUBLIC tests/emulator)
# Packs are read as words. The switch between fibers does not keep a shadow stack.
target_compile_options(emulator PUBLIC -O1 -fno-strict-aliasing -Wno-maybe-uninitialized
                       $<$<STREQUAL:${CMAKE_SYSTEM_PROCESSOR},x86_64>:-fcf-protection=none>)
if(TORCHNNX_SANITIZE)
  # The checks left out cost most of the build's time. Arrays on the stack stand for registers, and
  # UBSan checks their indices.
  set(sanitizers -fsanitize=address,undefined -fno-sanitize-recover=all
      -fno-sanitize=null,object-size,pointer-overflow,vptr -fno-sanitize-address-use-after-scope
      $<$<CXX_COMPILER_ID:GNU>:--param=asan-stack=0>)
  target_compile_definitions(emulator PUBLIC TORCHNNX_SANITIZED)
  target_compile_options(emulator PUBLIC ${sanitizers})
  target_link_options(emulator PUBLIC ${sanitizers})
endif()

file(GLOB_RECURSE emulated_sources CONFIGURE_DEPENDS csrc/cuda/*.cu)
set_source_files_properties(${emulated_sources} tests/emulator/faults.cu PROPERTIES LANGUAGE CXX)

add_binary(_emulated csrc/bindings/module.cpp csrc/bindings/cuda_backend.cpp
           ${emulated_sources})
add_executable(faults tests/emulator/faults.cu)
foreach(target _emulated faults)
  target_include_directories(${target} BEFORE PRIVATE tests/emulator)
  target_link_libraries(${target} PRIVATE emulator)
endforeach()
