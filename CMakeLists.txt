cmake_minimum_required(VERSION 3.22)
project(Lockstep VERSION 0.1.0 LANGUAGES CXX)

option(LOCKSTEP_CUDA "Build the CUDA back end if there is a toolkit" ON)
option(LOCKSTEP_CUDNN "Convolve on GPUs if there is cuDNN 9" ON)
option(LOCKSTEP_MPI "Run across processes and hosts if there is an MPI" ON)
option(LOCKSTEP_LAUNCH "Build the launch program" ${PROJECT_IS_TOP_LEVEL})
option(LOCKSTEP_INSTALL "Have cmake --install install Lockstep" ${PROJECT_IS_TOP_LEVEL})
option(LOCKSTEP_TESTS "Build the tests, the benchmarks and the CUDA simulator" OFF)
option(LOCKSTEP_TEST_ALL "Under a sanitizer, run the slow checks and repeats too" OFF)
option(LOCKSTEP_UNITS "Compile each folder as one unit: far quicker from scratch, slower after one edit" ON)
option(LOCKSTEP_WERROR "Treat compiler warnings as errors" OFF)
set(LOCKSTEP_SANITIZE "" CACHE STRING "Sanitizers, as -fsanitize takes them")

if(LOCKSTEP_TESTS)
  set(LOCKSTEP_LAUNCH ON)  # they run it
endif()

include(cmake/Versions.cmake)
include(cmake/Compiler.cmake)
include(cmake/Dependencies.cmake)
include(cmake/Cuda.cmake)
include(cmake/Units.cmake)
include(cmake/Layers.cmake)

set_source_files_properties(runtime/core/text.cpp PROPERTIES
  COMPILE_DEFINITIONS LOCKSTEP_VERSION="${PROJECT_VERSION}")
set_source_files_properties(collectives/group/device_table.cpp PROPERTIES
  COMPILE_DEFINITIONS LOCKSTEP_COMPILER="${CMAKE_CXX_COMPILER_ID}-${CMAKE_CXX_COMPILER_VERSION}")

target_link_libraries(lockstep_gpu PUBLIC lockstep_dependencies)
if(LOCKSTEP_HAS_CUDA)
  target_compile_definitions(lockstep_gpu PRIVATE LOCKSTEP_KERNEL_COMPILER="nvcc-${CMAKE_CUDA_COMPILER_VERSION}")
  target_link_libraries(lockstep_gpu PUBLIC CUDA::cudart_static CUDA::cublasLt)
else()
  target_sources(lockstep_gpu PRIVATE runtime/device/no_cuda.cpp)
endif()
if(LOCKSTEP_HAS_CUDA AND LOCKSTEP_HAS_CUDNN)
  target_include_directories(lockstep_gpu SYSTEM PRIVATE ${CUDNN_INCLUDE_DIR})
  target_link_libraries(lockstep_gpu PUBLIC ${CUDNN_LIBRARY})
endif()
if(LOCKSTEP_HAS_CUDA AND LOCKSTEP_HAS_NCCL)
  target_sources(lockstep_gpu PRIVATE collectives/transport/nccl.cpp)
  target_include_directories(lockstep_gpu SYSTEM PRIVATE ${NCCL_INCLUDE_DIR})
  target_link_libraries(lockstep_gpu PUBLIC ${NCCL_LIBRARY})
else()
  target_sources(lockstep_gpu PRIVATE collectives/transport/no_nccl.cpp)
endif()

lockstep_unite(${LOCKSTEP_LAYERS} lockstep_gpu)

# Shared, and bound to its own code. In a static library, the linker could take a template's code from the
# program in place of ours, with the program's flags. It also spares the program our dependencies.
add_library(lockstep SHARED)
add_library(lockstep::lockstep ALIAS lockstep)
target_compile_features(lockstep PUBLIC cxx_std_20)
target_include_directories(lockstep PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
target_link_libraries(lockstep PRIVATE ${LOCKSTEP_LAYERS} lockstep_gpu)
foreach(language CXX CUDA)  # a parent's preset would hide what exports.map shows
  set_property(TARGET lockstep ${LOCKSTEP_LAYERS} lockstep_gpu PROPERTY ${language}_VISIBILITY_PRESET)
endforeach()
set(exports ${PROJECT_SOURCE_DIR}/cmake/exports.map)
target_link_options(lockstep PRIVATE LINKER:--version-script=${exports},-Bsymbolic-functions)
set_target_properties(lockstep PROPERTIES LINK_DEPENDS ${exports}
  VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})

if(LOCKSTEP_LAUNCH)
  find_package(spdlog 1.10 CONFIG REQUIRED)
  find_package(CLI11 2.1 CONFIG REQUIRED)
  lockstep_layer(launch FOLDERS launch)
  target_link_libraries(lockstep_launch PUBLIC spdlog::spdlog fmt::fmt PRIVATE CLI11::CLI11)
  # Its parser is a third of the build's time when optimised, and runs once.
  set_source_files_properties(launch/command_line.cpp launch/flags.cpp PROPERTIES COMPILE_OPTIONS -O0)
  lockstep_unite(lockstep_launch)
  add_executable(launch)
  target_link_libraries(launch PRIVATE lockstep_launch lockstep)
endif()

if(LOCKSTEP_INSTALL)
  include(cmake/Install.cmake)
endif()

if(PROJECT_IS_TOP_LEVEL)  # for scripts/test-portable, whose builds have no other test
  add_executable(portable_digest EXCLUDE_FROM_ALL tests/portable/digest.cpp)
  target_link_libraries(portable_digest PRIVATE ${LOCKSTEP_LAYERS} lockstep_gpu)
endif()

if(LOCKSTEP_TESTS)
  # The same objects with nothing hidden, for the tests and the benchmarks.
  add_library(lockstep_internal STATIC)
  target_link_libraries(lockstep_internal PRIVATE ${LOCKSTEP_LAYERS} lockstep_gpu)

  enable_testing()
  add_subdirectory(tests)
  add_subdirectory(benchmarks)
  add_subdirectory(python)
  include(cmake/Lint.cmake)
endif()
