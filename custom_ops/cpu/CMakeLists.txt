# The CPU kernel library. The runtime is compiled once, and the kernels once for each target.
cmake_minimum_required(VERSION 3.21)
project(paddle_fusion_kernels LANGUAGES CXX)

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

# Lowest first. runtime/targets.cc lists the CPU features that each target's flags need.
set(known_targets baseline)
set(flags_baseline "")
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  list(APPEND known_targets avx2 avx512)
  set(flags_avx2 -mavx2 -mfma -mf16c)
  set(flags_avx512 ${flags_avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
endif()

set(PF_CPU_TARGETS "${known_targets}" CACHE STRING "The instruction sets to compile the kernels for")
set(unknown_targets ${PF_CPU_TARGETS})
list(REMOVE_ITEM unknown_targets ${known_targets})
if(unknown_targets OR NOT "baseline" IN_LIST PF_CPU_TARGETS)
  message(FATAL_ERROR "PF_CPU_TARGETS is '${PF_CPU_TARGETS}'; expected baseline and any of '${known_targets}'")
endif()

cmake_path(GET CMAKE_CURRENT_SOURCE_DIR PARENT_PATH include_dir)
file(GLOB runtime_sources CONFIGURE_DEPENDS runtime/*.cc)
file(GLOB_RECURSE kernel_sources CONFIGURE_DEPENDS ops/*.cc gemm/*.cc)

find_package(Threads REQUIRED)
add_library(paddle_fusion_kernels SHARED)
target_include_directories(paddle_fusion_kernels PUBLIC ${include_dir})
target_compile_features(paddle_fusion_kernels PUBLIC cxx_std_17)
target_link_libraries(paddle_fusion_kernels PRIVATE Threads::Threads)

# Compiles the sources, and puts their objects next on the library's link line.
function(pf_add_objects name)
  add_library(${name} OBJECT ${ARGN})
  target_include_directories(${name} PRIVATE ${include_dir})
  set_target_properties(${name} PROPERTIES
    CXX_STANDARD 17
    CXX_STANDARD_REQUIRED ON
    CXX_EXTENSIONS OFF
    CXX_VISIBILITY_PRESET hidden
    POSITION_INDEPENDENT_CODE ON
    INTERPROCEDURAL_OPTIMIZATION OFF)
  # No -ffast-math: NaN and infinity must propagate. The build type sets the optimisation level.
  target_compile_options(${name} PRIVATE -ffp-contract=fast -fno-math-errno -Wall -Wno-psabi)
  target_sources(paddle_fusion_kernels PRIVATE $<TARGET_OBJECTS:${name}>)
endfunction()

# The linker keeps the first copy of a shared inline function, so the narrowest objects lead.
pf_add_objects(pf_cpu_runtime ${runtime_sources})
foreach(target IN LISTS known_targets)
  if(target IN_LIST PF_CPU_TARGETS)
    pf_add_objects(pf_cpu_${target} target.cc ${kernel_sources})
    target_compile_options(pf_cpu_${target} PRIVATE ${flags_${target}})
    target_compile_definitions(pf_cpu_${target} PRIVATE PF_TARGET=${target})
    string(TOUPPER ${target} upper)
    target_compile_definitions(pf_cpu_runtime PRIVATE PF_HAS_${upper})
  endif()
endforeach()

install(TARGETS paddle_fusion_kernels DESTINATION .)
