cmake_minimum_required(VERSION 3.21)
project(simulated_device LANGUAGES CXX)

include(../../custom_ops/bindings/paddle/Paddle.cmake)

add_library(plugin MODULE host_kernels.cc runtime.cc vendor_ops.cc)
target_compile_options(plugin PRIVATE -O1)
target_link_libraries(plugin PRIVATE paddle)
install(TARGETS plugin DESTINATION .)
