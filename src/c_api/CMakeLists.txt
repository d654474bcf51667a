latentia_sources(c_api attention.cpp boundary.cpp indexer.cpp)
target_compile_definitions(latentia_c_api PRIVATE LATENTIA_VERSION="${PROJECT_VERSION}")

# The shared library exports the C API alone, so its C++ and CUDA runtimes cannot meet a program's.
add_library(latentia_shared SHARED $<TARGET_OBJECTS:latentia_c_api>)
add_library(latentia::shared ALIAS latentia_shared)
set_target_properties(latentia_shared PROPERTIES
  OUTPUT_NAME latentia EXPORT_NAME shared LINKER_LANGUAGE CXX
  VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR}
  LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR} EXCLUDE_FROM_ALL $<BOOL:${SKBUILD}>)
target_include_directories(latentia_shared INTERFACE
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_link_libraries(latentia_shared PRIVATE latentia)
target_link_options(latentia_shared PRIVATE
  LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
