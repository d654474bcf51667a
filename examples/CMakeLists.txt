# Builds on its own against an installed Latentia:
#   cmake -S examples -B build/examples -DCMAKE_PREFIX_PATH=PREFIX && cmake --build build/examples
cmake_minimum_required(VERSION 3.25)
project(latentia_examples LANGUAGES C CXX)

if(NOT TARGET latentia::latentia)
  find_package(latentia 0.1 REQUIRED)
endif()

add_executable(decode_step decode_step.cpp)
target_link_libraries(decode_step PRIVATE latentia::latentia)

add_executable(sparse_step sparse_step.c)
set_target_properties(sparse_step PROPERTIES C_STANDARD 99 C_EXTENSIONS OFF)
target_link_libraries(sparse_step PRIVATE latentia::shared)

# Latentia brings this target if it was built with CUDA.
if(TARGET CUDA::cudart_static)
  add_executable(gpu_decode gpu_decode.cpp)
  target_link_libraries(gpu_decode PRIVATE latentia::latentia CUDA::cudart_static)
endif()
