include(CMakePackageConfigHelpers)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/latentia)
install(TARGETS latentia EXPORT latentia-targets)
install(DIRECTORY include/latentia TYPE INCLUDE)
install(EXPORT latentia-targets NAMESPACE latentia:: DESTINATION ${package_dir})
configure_package_config_file(cmake/latentia-config.cmake.in latentia-config.cmake
                              INSTALL_DESTINATION ${package_dir})
write_basic_package_version_file(latentia-config-version.cmake COMPATIBILITY SameMinorVersion)
install(FILES ${PROJECT_BINARY_DIR}/latentia-config.cmake
              ${PROJECT_BINARY_DIR}/latentia-config-version.cmake DESTINATION ${package_dir})
