cmake_minimum_required(VERSION 3.24)
project(torchnnx LANGUAGES CXX)

option(TORCHNNX_WERROR "Treat compiler warnings as errors" OFF)
option(TORCHNNX_EMULATE "Build the CUDA emulator for the tests, and nothing else" OFF)
option(TORCHNNX_DRIVERS "Build the programs that compare the CPU variants, and nothing else" OFF)
set(PYBIND11_INCLUDE "" CACHE PATH "The folder that holds pybind11/pybind11.h, if not Python's")

if(WIN32 OR NOT CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang|IntelLLVM")
  message(FATAL_ERROR "torchnnx needs GCC or Clang on Linux or macOS, but got "
                      "${CMAKE_CXX_COMPILER_ID} on ${CMAKE_SYSTEM_NAME}. Name the compiler in CXX; "
                      "on Windows, use WSL.")
endif()

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

if(NOT TORCHNNX_DRIVERS)
  find_package(Python COMPONENTS Interpreter Development.Module)
  if(NOT Python_FOUND)
    message(FATAL_ERROR "torchnnx: Python's headers were not found. Install them, for example with "
                        "`apt install python3-dev` or `dnf install python3-devel`.")
  endif()
  if(NOT PYBIND11_INCLUDE)
    execute_process(COMMAND ${Python_EXECUTABLE} -c "import pybind11; print(pybind11.get_include())"
                    OUTPUT_VARIABLE PYBIND11_INCLUDE OUTPUT_STRIP_TRAILING_WHITESPACE
                    COMMAND_ERROR_IS_FATAL ANY)
  endif()
endif()
include_directories(csrc)

# A multiply-add is fused only where the source says so: otherwise a value could depend on
# whether a vector body or its tail computed it.
set(host_flags -Wall -Wextra -Wno-psabi -ffp-contract=off -fno-math-errno)
if(TORCHNNX_WERROR)
  list(APPEND host_flags -Werror)
endif()
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:${host_flags}>")

# One Python module, of csrc/bindings/module.cpp and a backend's sources.
function(add_binary name)
  Python_add_library(${name} MODULE WITH_SOABI ${ARGN})
  target_compile_definitions(${name} PRIVATE TORCHNNX_MODULE=${name})
  target_include_directories(${name} SYSTEM PRIVATE ${PYBIND11_INCLUDE})
  install(TARGETS ${name} LIBRARY DESTINATION .)
endfunction()

if(TORCHNNX_EMULATE)
  include(tests/emulator/emulator.cmake)
elseif(TORCHNNX_DRIVERS)
  include(cmake/cpu.cmake)
  include(tests/variants/drivers.cmake)
else()
  include(cmake/cpu.cmake)
  add_library(bindings OBJECT csrc/bindings/module.cpp)
  target_include_directories(bindings SYSTEM PRIVATE ${PYBIND11_INCLUDE} ${Python_INCLUDE_DIRS})
  add_binary(_cpu $<TARGET_OBJECTS:bindings> csrc/bindings/cpu_backend.cpp csrc/cpu/plan.cpp)
  link_variants(_cpu ${TORCHNNX_VARIANTS})
  include(cmake/cuda.cmake)
endif()
