latentia_sources(dispatch chips.cpp dispatcher.cpp pool.cpp preferences.cpp registry.cpp
                 tuning_table.cpp)
set_property(SOURCE registry.cpp PROPERTY COMPILE_DEFINITIONS
             $<$<BOOL:${LATENTIA_WITH_CUDA}>:LATENTIA_WITH_CUDA>
             $<$<BOOL:${LATENTIA_WITH_HOPPER}>:LATENTIA_WITH_HOPPER>)

file(GLOB tables CONFIGURE_DEPENDS tables/*.json)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${tables})
set(literals "")
foreach(table IN LISTS tables)
  file(READ ${table} text)
  string(APPEND literals "R\"json(${text})json\",\n")
endforeach()
file(CONFIGURE OUTPUT builtin_tables.inc CONTENT "@literals@" @ONLY)
target_include_directories(latentia_dispatch PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
