# The kernel library and the Python module, which know nothing of Paddle. The custom ops are a project of their
# own, in bindings/paddle, since they are built again for each Paddle.
cmake_minimum_required(VERSION 3.21)
project(paddle_fusion LANGUAGES CXX)

set(PF_PYTHON_INCLUDE "" CACHE PATH "The folder of Python.h")

add_subdirectory(cpu)

add_library(_kernels MODULE bindings/python/module.cc)
target_include_directories(_kernels SYSTEM PRIVATE ${PF_PYTHON_INCLUDE})
target_compile_definitions(_kernels PRIVATE Py_LIMITED_API=0x030A0000)
target_compile_options(_kernels PRIVATE -Wall -fno-plt)
target_link_libraries(_kernels PRIVATE paddle_fusion_kernels)
set_target_properties(_kernels PROPERTIES
  PREFIX ""
  SUFFIX .abi3.so
  CXX_VISIBILITY_PRESET hidden
  INSTALL_RPATH $ORIGIN)

install(TARGETS _kernels DESTINATION .)
