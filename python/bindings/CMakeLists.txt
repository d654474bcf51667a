file(GLOB sources CONFIGURE_DEPENDS *.cpp)
nanobind_add_module(_core STABLE_ABI NB_SUPPRESS_WARNINGS NB_DOMAIN latentia ${sources})
target_link_libraries(_core PRIVATE latentia latentia_internal OpenMP::OpenMP_CXX)
# Keeps the static CUDA runtime apart from the one that PyTorch loads.
target_link_options(_core PRIVATE LINKER:--exclude-libs,ALL)

if(SKBUILD)
  install(TARGETS _core LIBRARY DESTINATION latentia)
else()
  set_target_properties(_core PROPERTIES LIBRARY_OUTPUT_DIRECTORY
                                         ${PROJECT_SOURCE_DIR}/python/latentia)
endif()
