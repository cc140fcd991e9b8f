# The target `paddle`: the headers and libraries of the package in PF_PADDLE_ROOT. What links to it has no rpath
# to them, and is loaded after Paddle.
set(PF_PADDLE_ROOT "" CACHE PATH "The folder of the installed paddle package")

add_library(paddle INTERFACE)
target_compile_features(paddle INTERFACE cxx_std_17)
target_compile_definitions(paddle INTERFACE PADDLE_NO_PYTHON)
target_include_directories(paddle SYSTEM INTERFACE ${PF_PADDLE_ROOT}/include ${PF_PADDLE_ROOT}/include/third_party)
target_link_directories(paddle INTERFACE ${PF_PADDLE_ROOT}/base ${PF_PADDLE_ROOT}/libs)
foreach(library base/libpaddle.so libs/libphi.so libs/libphi_core.so libs/libcommon.so)
  if(EXISTS ${PF_PADDLE_ROOT}/${library})
    cmake_path(GET library FILENAME name)
    target_link_libraries(paddle INTERFACE -l:${name})
  endif()
endforeach()
