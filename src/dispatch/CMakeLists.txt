latentia_sources(dispatch dispatcher.cpp preferences.cpp registry.cpp)
set_property(SOURCE registry.cpp PROPERTY COMPILE_DEFINITIONS
             $<$<BOOL:${LATENTIA_WITH_CUDA}>:LATENTIA_WITH_CUDA>
             $<$<BOOL:${LATENTIA_WITH_HOPPER}>:LATENTIA_WITH_HOPPER>)
