# A project without C++, which installed_library.sh builds against the installed package.
cmake_minimum_required(VERSION 3.25)
project(latentia_from_c LANGUAGES C)

find_package(latentia REQUIRED)
add_executable(sparse_step ../../examples/sparse_step.c)
target_link_libraries(sparse_step PRIVATE latentia::shared)
