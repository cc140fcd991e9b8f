# The kernel library and the Python module, which know nothing of Paddle. The custom ops are a project of their
# own, in bindings/paddle, since they are built again for each Paddle.
cmake_minimum_required(VERSION 3.21)
project(paddle_fusion LANGUAGES CXX)

set(PF_PYTHON_INCLUDE "" CACHE PATH "The folder of Python.h")
set(PF_DLPACK_INCLUDE "" CACHE PATH "The folder that holds dlpack/dlpack.h")
set(PF_PYTHON_LIBRARY "" CACHE FILEPATH "On Windows, python3.lib")

add_subdirectory(cpu)

add_library(_kernels MODULE bindings/python/module.cc)
target_include_directories(_kernels SYSTEM PRIVATE ${PF_PYTHON_INCLUDE} ${PF_DLPACK_INCLUDE})
target_compile_definitions(_kernels PRIVATE Py_LIMITED_API=0x030A0000)
target_compile_options(_kernels PRIVATE -Wall -Wno-missing-braces)
target_link_libraries(_kernels PRIVATE paddle_fusion_kernels)
set_target_properties(_kernels PROPERTIES PREFIX "" SUFFIX .abi3.so CXX_VISIBILITY_PRESET hidden)

if(WIN32)
  target_link_libraries(_kernels PRIVATE ${PF_PYTHON_LIBRARY})
  set_target_properties(_kernels PROPERTIES SUFFIX .pyd)
elseif(APPLE)
  target_link_options(_kernels PRIVATE -undefined dynamic_lookup)  # Python's functions are the process's
  set_target_properties(_kernels PROPERTIES INSTALL_RPATH @loader_path)
else()
  target_compile_options(_kernels PRIVATE -fno-plt)
  set_target_properties(_kernels PROPERTIES INSTALL_RPATH $ORIGIN)
endif()

install(TARGETS _kernels DESTINATION .)
