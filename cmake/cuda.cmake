# The CUDA module, where an nvcc works. `_cuda.txt` tells the package what was built: its first
# line lists the architectures, and the rest is the reason if there are none.

set(TORCHNNX_CUDA "" CACHE STRING "0 skips the CUDA kernels, 1 requires them, empty tries them")
set(TORCHNNX_CUDA_FAILURE "" CACHE STRING "Why an earlier attempt to build them failed")
include(cmake/cuda_architectures.cmake)

# Compiles and links an empty kernel, since a failure inside enable_language cannot be caught.
function(find_cuda_problem nvcc architectures result)
  set(options -std=c++17 -ccbin ${host_compiler})
  foreach(architecture IN LISTS architectures)
    string(REGEX REPLACE "-.*" "" number ${architecture})
    list(APPEND options -gencode arch=compute_${number},code=sm_${number})
  endforeach()
  file(WRITE ${CMAKE_BINARY_DIR}/probe.cu
       "#include <functional>\n__global__ void probe() {}\nint main() { probe<<<1, 1>>>(); }\n")
  execute_process(COMMAND ${nvcc} ${options} probe.cu -o probe WORKING_DIRECTORY ${CMAKE_BINARY_DIR}
                  RESULT_VARIABLE status OUTPUT_VARIABLE output ERROR_VARIABLE output)
  if(NOT status EQUAL 0)
    string(SUBSTRING "${output}" 0 600 output)
    string(STRIP "${output}" output)
    set(${result} "${nvcc} could not compile a test kernel with ${host_compiler}: ${output}"
        PARENT_SCOPE)
  endif()
endfunction()

set(cuda_problem "")
set(cuda_built "")
if(TORCHNNX_CUDA STREQUAL "0")
  set(cuda_problem "the build was run with TORCHNNX_CUDA=0")
elseif(TORCHNNX_CUDA_FAILURE)
  set(cuda_problem "${TORCHNNX_CUDA_FAILURE}")
else()
  set(nvcc "$ENV{CUDACXX}")
  if(NOT nvcc)
    unset(nvcc)
    find_program(nvcc nvcc HINTS ENV CUDA_HOME ENV CUDA_PATH PATHS /usr/local/cuda
                 PATH_SUFFIXES bin NO_CACHE)
  endif()
  set(host_compiler "$ENV{CUDAHOSTCXX}")
  if(NOT host_compiler)
    set(host_compiler ${CMAKE_CXX_COMPILER})
  endif()
  choose_architectures(architectures)
  if(NOT nvcc)
    set(cuda_problem "nvcc was not found on PATH, in CUDA_HOME or in /usr/local/cuda")
  elseif(NOT architectures)
    string(CONCAT cuda_problem "TORCH_CUDA_ARCH_LIST is '$ENV{TORCH_CUDA_ARCH_LIST}', "
           "but a list such as '8.0 9.0+PTX' was expected")
  else()
    find_cuda_problem("${nvcc}" "${architectures}" cuda_problem)
  endif()
endif()

if(cuda_problem STREQUAL "")
  set(CMAKE_CUDA_COMPILER ${nvcc})
  set(CMAKE_CUDA_HOST_COMPILER ${host_compiler})
  set(CMAKE_CUDA_ARCHITECTURES ${architectures})
  enable_language(CUDA)
  set(CMAKE_CUDA_FLAGS_RELEASE "-O1 -DNDEBUG") # for the host code, which only plans launches

  file(GLOB_RECURSE cuda_sources CONFIGURE_DEPENDS csrc/cuda/*.cu)
  add_binary(_cuda $<TARGET_OBJECTS:bindings> csrc/bindings/cuda_backend.cpp ${cuda_sources})
  set_target_properties(_cuda PROPERTIES CUDA_STANDARD 17 CUDA_RUNTIME_LIBRARY Static
                        CUDA_VISIBILITY_PRESET hidden)
  set(device_flags --expt-relaxed-constexpr --fmad=false -Xcompiler=-Wall,-Wextra)
  if(TORCHNNX_WERROR)
    list(APPEND device_flags --Werror=all-warnings -Xcompiler=-Werror)
  endif()
  target_compile_options(_cuda PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${device_flags}>")
  # Our calls must reach our copy of the runtime, not the one that torch has loaded.
  target_link_options(_cuda PRIVATE LINKER:--exclude-libs,ALL)

  list(TRANSFORM architectures REPLACE "^([0-9]+[af]?)$" "sm_\\1 compute_\\1")
  list(TRANSFORM architectures REPLACE "^(.*)-real$" "sm_\\1")
  list(TRANSFORM architectures REPLACE "^(.*)-virtual$" "compute_\\1")
  list(JOIN architectures " " cuda_built)
  message(STATUS "torchnnx: building the CUDA kernels for ${cuda_built}")
elseif(TORCHNNX_CUDA STREQUAL "1")
  message(FATAL_ERROR "torchnnx: TORCHNNX_CUDA=1 requires the CUDA kernels, but ${cuda_problem}")
elseif(nvcc OR TORCHNNX_CUDA_FAILURE)
  message(WARNING "torchnnx: building for the CPU only, because ${cuda_problem}")
else()
  message(STATUS "torchnnx: building for the CPU only, because ${cuda_problem}")
endif()

file(WRITE ${CMAKE_BINARY_DIR}/_cuda.txt "${cuda_built}\n${cuda_problem}")
install(FILES ${CMAKE_BINARY_DIR}/_cuda.txt DESTINATION .)
