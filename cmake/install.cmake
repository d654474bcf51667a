include(CMakePackageConfigHelpers)

set(CMAKE_INSTALL_DEFAULT_COMPONENT_NAME library)
set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/latentia)
install(TARGETS latentia EXPORT latentia-targets)
install(TARGETS latentia_shared EXPORT latentia-shared-targets)
install(DIRECTORY include/latentia TYPE INCLUDE)
install(EXPORT latentia-targets NAMESPACE latentia:: DESTINATION ${package_dir})
install(EXPORT latentia-shared-targets NAMESPACE latentia:: DESTINATION ${package_dir})
configure_package_config_file(cmake/latentia-config.cmake.in latentia-config.cmake
                              INSTALL_DESTINATION ${package_dir})
# A program written against one release works with every later one.
write_basic_package_version_file(latentia-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/latentia-config.cmake
              ${PROJECT_BINARY_DIR}/latentia-config-version.cmake DESTINATION ${package_dir})

# The paths are relative to the file, since `cmake --install --prefix` chooses the place later.
file(RELATIVE_PATH pc_includedir ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig
     ${CMAKE_INSTALL_FULL_INCLUDEDIR})
set(pc_static_libraries ${OpenMP_CXX_LIB_NAMES} stdc++ m)
list(TRANSFORM pc_static_libraries PREPEND -l)
if(LATENTIA_WITH_CUDA)
  list(PREPEND pc_static_libraries -L${CUDAToolkit_LIBRARY_DIR} -lcudart_static -ldl -lrt)
endif()
list(JOIN pc_static_libraries " " pc_static_libraries)
configure_file(cmake/latentia.pc.in latentia.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/latentia.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
