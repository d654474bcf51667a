if(LATENTIA_PYTHON)
  find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module
               OPTIONAL_COMPONENTS Development.SABIModule)
  find_package(nanobind CONFIG REQUIRED HINTS "${Python_SITELIB}/nanobind/cmake")
endif()

# Header-only and private. pip supplies it as a build requirement; otherwise the system does.
find_path(LATENTIA_JSON_INCLUDE_DIR nlohmann/json.hpp
          HINTS ${CMAKE_PREFIX_PATH} ${Python_SITELIB} PATH_SUFFIXES nlohmann_json/include)
if(NOT LATENTIA_JSON_INCLUDE_DIR)
  message(FATAL_ERROR "nlohmann/json.hpp is missing: install nlohmann-json3-dev or its equivalent")
endif()

find_package(OpenMP REQUIRED COMPONENTS CXX)
