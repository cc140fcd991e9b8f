# The custom ops, for the C++ ABI of one Paddle build, and with PF_CUDA the CUDA kernels that they launch.
cmake_minimum_required(VERSION 3.21)
project(paddle_fusion_ops LANGUAGES CXX)

set(PF_KERNELS_LIBRARY "" CACHE FILEPATH "The CPU kernel library, which is loaded before the ops")
option(PF_CUDA "Build the CUDA kernels" OFF)

include(Paddle.cmake)
set(sources ${CMAKE_CURRENT_SOURCE_DIR}/../..)

add_library(paddle_fusion_ops MODULE ops.cc)
target_include_directories(paddle_fusion_ops PRIVATE ${sources})
target_compile_options(paddle_fusion_ops PRIVATE -O1)  # it only checks and launches, and may be built on import
target_link_libraries(paddle_fusion_ops PRIVATE paddle ${PF_KERNELS_LIBRARY})
set_target_properties(paddle_fusion_ops PROPERTIES INSTALL_RPATH $ORIGIN)
install(TARGETS paddle_fusion_ops DESTINATION .)

if(PF_CUDA)
  # Machine code for each architecture, and the last one's PTX for later cards.
  set(CMAKE_CUDA_ARCHITECTURES 75-real 80-real 90)
  enable_language(CUDA)
  add_library(paddle_fusion_cuda SHARED ${sources}/cuda/kernels.cu)
  target_include_directories(paddle_fusion_cuda PRIVATE ${sources})
  target_link_options(paddle_fusion_cuda PRIVATE LINKER:--exclude-libs=ALL)
  set_target_properties(paddle_fusion_cuda PROPERTIES
    CUDA_STANDARD 17
    CUDA_RUNTIME_LIBRARY Static
    CUDA_VISIBILITY_PRESET hidden)
  install(TARGETS paddle_fusion_cuda DESTINATION .)

  target_compile_definitions(paddle_fusion_ops PRIVATE PADDLE_WITH_CUDA)
  target_include_directories(paddle_fusion_ops SYSTEM PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
  target_link_libraries(paddle_fusion_ops PRIVATE paddle_fusion_cuda)
endif()
