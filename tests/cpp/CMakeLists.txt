# The system's GoogleTest if it has one.
include(FetchContent)
set(INSTALL_GTEST OFF)
FetchContent_Declare(googletest GIT_REPOSITORY https://github.com/google/googletest.git
                     GIT_TAG v1.15.2 GIT_SHALLOW ON FIND_PACKAGE_ARGS NAMES GTest)
FetchContent_MakeAvailable(googletest)

file(GLOB tests CONFIGURE_DEPENDS *_test.cpp)
foreach(source IN LISTS tests)
  cmake_path(GET source STEM name)
  add_executable(${name} ${source})
  target_link_libraries(${name} PRIVATE latentia latentia_internal GTest::gtest_main)
  target_compile_options(${name} PRIVATE -O0) # Most of a test's time is its compilation.
  add_test(NAME ${name} COMMAND ${name})
endforeach()
