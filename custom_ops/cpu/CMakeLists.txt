# The CPU kernel library. The runtime is compiled once, the kernels once for each target, and each matrix
# unit once with its own flags.
cmake_minimum_required(VERSION 3.21)
project(paddle_fusion_kernels LANGUAGES CXX)

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

# Lowest first. runtime/{targets,units}.cc list the CPU features that these flags need.
set(known_targets baseline)
set(flags_baseline "")
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  list(APPEND known_targets avx2 avx512)
  set(flags_avx2 -mavx2 -mfma -mf16c)
  set(flags_avx512 ${flags_avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  set(units avx2 avx_vnni avx512_vnni avx512_bf16 amx)
  set(flags_avx_vnni ${flags_avx2} -mavxvnni)
  set(flags_avx512_vnni ${flags_avx512} -mavx512vnni)
  set(flags_avx512_bf16 ${flags_avx512} -mavx512bf16)
  set(flags_amx ${flags_avx512} -mamx-tile -mamx-int8 -mamx-bf16)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$")
  set(units dotprod i8mm bfmmla)
  set(flags_dotprod -march=armv8.2-a+dotprod)
  set(flags_i8mm -march=armv8.2-a+i8mm)
  set(flags_bfmmla -march=armv8.2-a+bf16)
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

if(WIN32)  # there are no custom ops to share it with, so its objects go into whatever links to it
  add_library(paddle_fusion_kernels INTERFACE)
  set(objects_scope INTERFACE)
else()
  add_library(paddle_fusion_kernels SHARED)
  set(objects_scope PRIVATE)
  find_package(Threads REQUIRED)
  target_link_libraries(paddle_fusion_kernels PRIVATE Threads::Threads)
  install(TARGETS paddle_fusion_kernels DESTINATION .)
endif()
target_include_directories(paddle_fusion_kernels INTERFACE ${include_dir})
target_compile_features(paddle_fusion_kernels INTERFACE cxx_std_17)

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
  target_sources(paddle_fusion_kernels ${objects_scope} $<TARGET_OBJECTS:${name}>)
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

# An older compiler leaves out the units that it does not know.
include(CheckCXXCompilerFlag)
foreach(unit IN LISTS units)
  list(GET flags_${unit} -1 newest_flag)
  check_cxx_compiler_flag(${newest_flag} knows_${unit})
  if(knows_${unit})
    pf_add_objects(pf_unit_${unit} units/${unit}.cc)
    target_compile_options(pf_unit_${unit} PRIVATE ${flags_${unit}})
    string(TOUPPER ${unit} upper)
    target_compile_definitions(pf_cpu_runtime PRIVATE PF_HAS_UNIT_${upper})
  endif()
endforeach()
