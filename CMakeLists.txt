cmake_minimum_required(VERSION 3.18)
project(expertd LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module NumPy)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

# Results must not depend on where the compiler would choose to fuse a multiply and an add.
set(OPTIONS -O3 -ffp-contract=off -fno-math-errno -Wall -Wextra -Wno-psabi)
set(SOURCE kernels/expertd_kernels/cpu/src)

nanobind_add_module(_native NOMINSIZE NB_SUPPRESS_WARNINGS ${SOURCE}/module.cpp ${SOURCE}/team.cpp ${SOURCE}/files.cpp)
target_compile_options(_native PRIVATE ${OPTIONS})
target_link_libraries(_native PRIVATE Threads::Threads)
target_include_directories(_native SYSTEM PRIVATE ${Python_NumPy_INCLUDE_DIRS})

# One source, compiled for each instruction set. The module picks a build at run time.
function(add_build name)
  add_library(${name} OBJECT ${SOURCE}/build.cpp)
  target_compile_definitions(${name} PRIVATE EXPERTD_BUILD=${name})
  target_compile_options(${name} PRIVATE ${OPTIONS} ${ARGN})
  target_link_libraries(_native PRIVATE ${name})
endfunction()

add_build(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_build(avx2 -mavx2 -mfma -mf16c)
  add_build(avx512 -mavx512f -mavx512bw -mavx512vl -mavx2 -mfma -mf16c)
  add_build(avx512_vnni -mavx512vnni -mavx512f -mavx512bw -mavx512vl -mavx2 -mfma -mf16c)
endif()

install(TARGETS _native LIBRARY DESTINATION expertd_kernels/cpu)
