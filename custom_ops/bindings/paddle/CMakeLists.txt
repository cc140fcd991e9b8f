# The custom ops, for the C++ ABI of one Paddle build.
cmake_minimum_required(VERSION 3.21)
project(paddle_fusion_ops LANGUAGES CXX)

set(PF_KERNELS_LIBRARY "" CACHE FILEPATH "The CPU kernel library, which is loaded before the ops")

include(Paddle.cmake)
set(sources ${CMAKE_CURRENT_SOURCE_DIR}/../..)

add_library(paddle_fusion_ops MODULE ops.cc)
target_include_directories(paddle_fusion_ops PRIVATE ${sources})
target_compile_options(paddle_fusion_ops PRIVATE -O1)  # it only checks and launches, and may be built on import
target_link_libraries(paddle_fusion_ops PRIVATE paddle ${PF_KERNELS_LIBRARY})
set_target_properties(paddle_fusion_ops PROPERTIES INSTALL_RPATH $<IF:$<PLATFORM_ID:Darwin>,@loader_path,$ORIGIN>)
install(TARGETS paddle_fusion_ops DESTINATION .)
