find_package(GTest 1.12 CONFIG REQUIRED)
find_package(Boost CONFIG QUIET COMPONENTS context)
if(NOT LOCKSTEP_SANITIZE)
  add_compile_options($<$<COMPILE_LANGUAGE:CXX>:-O1>)  # GoogleTest's macros take far longer to optimise than to run
endif()

# A sanitizer skips what has nothing more to show it, unless LOCKSTEP_TEST_ALL is set.
set(device_folders device engine models training)
if(LOCKSTEP_SANITIZE AND NOT LOCKSTEP_TEST_ALL)
  # Whole models and runs in the simulator reach no code that the CPU's run and the simulator's other tests miss.
  set(models "*Like*:*EveryOp*:*Crowded*:*Bf16*:*Fp16*:*Promise*:*Fingerprints*:Large*:*StepCounts*")
  set(runs "Bench.*:*Run.*:Meaning.*:Patience.*:*Predictor.*:TakeOver.*:UsersFiles.*")
  if(LOCKSTEP_SANITIZE STREQUAL thread)
    # One thread drives a device, so kernels, ops and models have no race.
    list(REMOVE_ITEM device_folders device models)
    set(device_filter "--gtest_filter=-${models}:*Doctor*:*Kernels*:*Cudnn*")
    set(simulator_filter "${device_filter}:${runs}")
    set(host_filter "--gtest_filter=-*Fuzz*:EveryCharacter.*:*.AHugeWord*")
  else()
    # KernelsOn has every kernel case, and sm_86 takes sm_90's kernels. The Variants have the other precisions.
    set(device_filter "--gtest_filter=-*Doctor*:*.TheTableCovers*:Tasks/*_fp32:Tasks/*_tf32:Tasks/*_fp16")
    set(simulator_filter "${device_filter}:${models}:${runs}:Each/KernelsOf.*:PortableKernels.*:*/KernelsOn.*/86")
  endif()
endif()

# A test program exits with 77 when it cannot run here. None may download, but from a mock of its own.
function(lockstep_test name label)
  add_test(NAME ${name} COMMAND ${ARGN} --gtest_brief=1)
  set_tests_properties(${name} PROPERTIES LABELS ${label} SKIP_RETURN_CODE 77 TIMEOUT 2400
    ENVIRONMENT_MODIFICATION HF_HUB_OFFLINE=set:1)
endfunction()

add_library(test_support STATIC support/backend.cpp support/files.cpp support/models.cpp)
target_compile_definitions(test_support PRIVATE LOCKSTEP_TEST_DATA="${CMAKE_CURRENT_SOURCE_DIR}/data")
target_link_libraries(test_support PUBLIC GTest::gmock GTest::gtest lockstep_dependencies)

# What needs no device.
file(GLOB sources CONFIGURE_DEPENDS core/*.cpp readers/*.cpp images/*.cpp text/*.cpp hub/*.cpp
  checkpoint/*.cpp)
add_executable(host_tests ${sources})
target_link_libraries(host_tests PRIVATE test_support lockstep_internal GTest::gtest_main)
target_link_options(host_tests PRIVATE LINKER:--wrap=write,--wrap=fsync,--wrap=rename,--wrap=flock,--wrap=posix_memalign)
lockstep_test(host library host_tests ${host_filter})

# The collectives. These tests also run with the devices' below, but here they must link without the autograd.
file(GLOB sources CONFIGURE_DEPENDS collectives/*.cpp)
add_library(collectives_test_objects OBJECT ${sources})
target_link_libraries(collectives_test_objects PUBLIC test_support)
add_executable(collectives_tests support/device_main.cpp)
target_link_libraries(collectives_tests PRIVATE collectives_test_objects test_support ${LOCKSTEP_CORE_LAYERS} lockstep_gpu)
lockstep_test(collectives release collectives_tests)

# What runs on CPUs, in the simulator and on real GPUs.
list(TRANSFORM device_folders APPEND /*.cpp)
file(GLOB sources CONFIGURE_DEPENDS ${device_folders})
add_library(device_test_objects OBJECT ${sources})
target_link_libraries(device_test_objects PUBLIC test_support)
add_executable(device_tests support/device_main.cpp)
target_link_libraries(device_tests PRIVATE collectives_test_objects device_test_objects test_support lockstep_internal)
if(LOCKSTEP_HAS_CUDA)
  add_subdirectory(support)
  target_sources(device_tests PRIVATE $<TARGET_OBJECTS:cube_kernel>)
endif()
lockstep_test(cpu library device_tests ${device_filter})
set_tests_properties(cpu PROPERTIES COST 2000)  # under a sanitizer, the longest
# Without AVX-512, this would only repeat `cpu`.
lockstep_test(cpu_avx2 release sh -c [[grep -q avx512f /proc/cpuinfo && exec "$0" "$@" || exit 77]]
  $<TARGET_FILE:device_tests> --gtest_filter=-Large*)
set_tests_properties(cpu_avx2 PROPERTIES ENVIRONMENT ONEDNN_MAX_CPU_ISA=AVX2)
lockstep_test(real_gpus release device_tests --gpu)
add_custom_target(library_tests DEPENDS host_tests device_tests)

if(TARGET kernel_ptx)
  add_test(NAME ptx COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/scripts/ptx_test.sh $<TARGET_OBJECTS:kernel_ptx> COMMAND_EXPAND_LISTS)
  set_tests_properties(ptx PROPERTIES LABELS release)
else()
  lockstep_test(ptx release sh -c "exit 77")
endif()

# Our choice of engines, made by the real cuDNN for cards that it is only told of.
if(LOCKSTEP_HAS_CUDA AND LOCKSTEP_HAS_CUDNN)
  add_executable(cudnn_tests cudnn/planner_test.cpp)
  target_include_directories(cudnn_tests SYSTEM PRIVATE ${CUDNN_INCLUDE_DIR})
  target_link_libraries(cudnn_tests PRIVATE lockstep_internal lockstep_dependencies CUDA::toolkit GTest::gmock GTest::gtest)
  lockstep_test(real_cudnn release cudnn_tests)
else()
  lockstep_test(real_cudnn release sh -c "exit 77")
endif()

# The programs, as a user runs them.
file(GLOB sources CONFIGURE_DEPENDS launch/*.cpp)
add_executable(launch_tests ${sources})
target_compile_definitions(launch_tests PRIVATE LOCKSTEP_BIN="${CMAKE_RUNTIME_OUTPUT_DIRECTORY}")
target_link_libraries(launch_tests PRIVATE test_support lockstep_internal GTest::gtest_main)
lockstep_test(launch release launch_tests --gtest_filter=-Hosts.*)
lockstep_test(hosts release launch_tests --gtest_filter=Hosts.*)
add_executable(hosts_tests hosts/library_test.cpp)  # which those start under mpirun
target_link_libraries(hosts_tests PRIVATE test_support lockstep_internal GTest::gtest_main)
add_dependencies(launch_tests launch hosts_tests)
lockstep_test(gpu_check release ${CMAKE_CURRENT_SOURCE_DIR}/scripts/gpu_check_test.sh ${CMAKE_RUNTIME_OUTPUT_DIRECTORY})
lockstep_test(setup release ${CMAKE_CURRENT_SOURCE_DIR}/scripts/setup_test.sh)

lockstep_unite(host_tests collectives_test_objects device_test_objects launch_tests)

# The library, as another project gets it.
if(LOCKSTEP_INSTALL AND NOT LOCKSTEP_SANITIZE)
  foreach(way symbols installed fetch_content deb)
    lockstep_test(package_${way} release ${CMAKE_CURRENT_SOURCE_DIR}/package/${way}_test.sh ${PROJECT_BINARY_DIR})
  endforeach()
endif()

if(NOT CUDAToolkit_FOUND OR NOT nccl_is_recent OR NOT Boost_FOUND)
  message(STATUS "Lockstep: no simulator, which needs the CUDA and NCCL headers and Boost.Context")
  lockstep_test(simulated_gpus library sh -c "exit 77")
  return()
endif()

set(LOCKSTEP_NVIDIA_INCLUDE_DIRS ${CUDAToolkit_INCLUDE_DIRS} ${NCCL_INCLUDE_DIR})
add_subdirectory(cuda_sim)
lockstep_test(simulator_itself release cuda_sim_tests)

# The library's own CUDA and NCCL sources, built by the host compiler.
file(GLOB cuda_host_sources CONFIGURE_DEPENDS ../runtime/cuda/*.cpp)
if(LOCKSTEP_HAS_CUDNN)
  list(FILTER cuda_host_sources EXCLUDE REGEX "/no_cudnn\\.cpp$")
else()
  list(FILTER cuda_host_sources EXCLUDE REGEX "/cudnn_[a-z]+\\.cpp$")
endif()
file(GLOB cuda_kernel_sources CONFIGURE_DEPENDS ../runtime/cuda/*.cu)
add_library(lockstep_sim STATIC ${cuda_host_sources} ../collectives/transport/nccl.cpp)
target_link_libraries(lockstep_sim PRIVATE ${LOCKSTEP_LAYERS})
cuda_sim_kernels(lockstep_sim ${cuda_kernel_sources})
target_compile_definitions(lockstep_sim PRIVATE LOCKSTEP_KERNEL_COMPILER="simulator")
target_link_libraries(lockstep_sim PUBLIC cuda_sim PRIVATE lockstep_dependencies)

add_executable(launch-sim)
target_link_libraries(launch-sim PRIVATE lockstep_launch lockstep_sim)
add_dependencies(launch_tests launch-sim)

file(GLOB sources CONFIGURE_DEPENDS simulated/*.cpp)
if(NOT LOCKSTEP_HAS_CUDNN)
  list(FILTER sources EXCLUDE REGEX "/cudnn_test\\.cpp$")
endif()
add_executable(simulated_tests ${sources})
cuda_sim_kernels(simulated_tests support/cube_kernel.cu)
target_link_libraries(simulated_tests PRIVATE collectives_test_objects device_test_objects test_support lockstep_sim)
foreach(half 0 1)  # the longest suite, so it starts first and on two cores
  lockstep_test(simulated_gpus_${half} library simulated_tests ${simulator_filter})
  set_tests_properties(simulated_gpus_${half} PROPERTIES COST 1000 ENVIRONMENT "GTEST_TOTAL_SHARDS=2;GTEST_SHARD_INDEX=${half}")
endforeach()
add_dependencies(library_tests simulated_tests)
lockstep_unite(cuda_sim cuda_sim_tests lockstep_sim simulated_tests)
