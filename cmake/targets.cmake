# The library, and the functions with which each source folder adds to it.
add_library(latentia STATIC)
add_library(latentia::latentia ALIAS latentia)
set_target_properties(latentia PROPERTIES LINKER_LANGUAGE CXX)
target_compile_features(latentia PUBLIC cxx_std_20)
target_include_directories(latentia PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
                                           $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_link_libraries(latentia PRIVATE OpenMP::OpenMP_CXX)
if(LATENTIA_WITH_CUDA)
  target_link_libraries(latentia PRIVATE CUDA::cudart_static)
endif()

# What the project's own code is compiled with, tests and bindings included.
add_library(latentia_internal INTERFACE)
target_include_directories(latentia_internal INTERFACE ${PROJECT_SOURCE_DIR}/include
                                                       ${PROJECT_SOURCE_DIR}/src)
target_include_directories(latentia_internal SYSTEM INTERFACE ${LATENTIA_JSON_INCLUDE_DIR})
target_compile_options(latentia_internal INTERFACE
  "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wno-missing-field-initializers>"
  "$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr>")
if(LATENTIA_SANITIZE)
  set(sanitizers -fsanitize=address,undefined -fno-sanitize-recover=all -fno-omit-frame-pointer)
  target_compile_options(latentia_internal INTERFACE "$<$<COMPILE_LANGUAGE:CXX>:${sanitizers}>")
  target_link_options(latentia PUBLIC ${sanitizers})
endif()

# latentia_sources(NAME FILE...) adds the files to the library through the target latentia_NAME.
function(latentia_sources name)
  add_library(latentia_${name} OBJECT ${ARGN})
  target_link_libraries(latentia_${name} PRIVATE latentia_internal)
  target_sources(latentia PRIVATE $<TARGET_OBJECTS:latentia_${name}>)
endfunction()

# latentia_cuda_sources(NAME [HOPPER] FILE...) is the same for GPU code: for every chip of
# LATENTIA_CUDA_ARCHITECTURES, or for sm_90a alone.
function(latentia_cuda_sources name)
  cmake_parse_arguments(PARSE_ARGV 1 arg HOPPER "" "")
  latentia_sources(${name} ${arg_UNPARSED_ARGUMENTS})
  set(target latentia_${name})
  set(flags ${LATENTIA_GENCODE})
  if(arg_HOPPER)
    set(flags "-gencode=arch=compute_90a,code=sm_90a" -Xptxas=--warn-on-spills)
    if(LATENTIA_CHECK_PTXAS)
      set_property(TARGET ${target} PROPERTY CUDA_COMPILER_LAUNCHER
                   sh ${PROJECT_SOURCE_DIR}/cmake/check_ptxas.sh ${CMAKE_CUDA_COMPILER_LAUNCHER})
    endif()
    if(LATENTIA_BARRIER_TIMEOUT)
      target_compile_definitions(${target} PRIVATE LATENTIA_BARRIER_TIMEOUT)
    endif()
  endif()
  target_compile_options(${target} PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${flags}>")
  target_link_libraries(${target} PRIVATE CUDA::toolkit)
endfunction()
