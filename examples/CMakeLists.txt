# Builds on its own against an installed Latentia:
#   cmake -S examples -B build/examples -DCMAKE_PREFIX_PATH=PREFIX && cmake --build build/examples
cmake_minimum_required(VERSION 3.25)
project(latentia_examples LANGUAGES CXX)

if(NOT TARGET latentia::latentia)
  find_package(latentia 0.1 REQUIRED)
endif()

add_executable(decode_step decode_step.cpp)
target_link_libraries(decode_step PRIVATE latentia::latentia)
