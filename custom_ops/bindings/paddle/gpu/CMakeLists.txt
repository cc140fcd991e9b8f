# The CUDA kernels, and what queues them on the stream of one Paddle build.
cmake_minimum_required(VERSION 3.21)

# Machine code for each architecture, and the last one's PTX for later cards.
set(CMAKE_CUDA_ARCHITECTURES 75-real 80-real 90)
project(paddle_fusion_cuda LANGUAGES CXX CUDA)

include(../Paddle.cmake)
set(sources ${CMAKE_CURRENT_SOURCE_DIR}/../../..)

add_library(kernels OBJECT ${sources}/cuda/kernels.cu)
target_include_directories(kernels PUBLIC ${sources})
set_target_properties(kernels PROPERTIES
  CUDA_STANDARD 17
  CUDA_VISIBILITY_PRESET hidden
  POSITION_INDEPENDENT_CODE ON)

add_library(paddle_fusion_cuda MODULE runner.cc)
target_compile_definitions(paddle_fusion_cuda PRIVATE PADDLE_WITH_CUDA)
target_compile_options(paddle_fusion_cuda PRIVATE -O1)
target_include_directories(paddle_fusion_cuda SYSTEM PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
target_link_libraries(paddle_fusion_cuda PRIVATE kernels paddle)
target_link_options(paddle_fusion_cuda PRIVATE LINKER:--exclude-libs=ALL)
set_target_properties(paddle_fusion_cuda PROPERTIES CUDA_RUNTIME_LIBRARY Static)
install(TARGETS paddle_fusion_cuda DESTINATION .)
