latentia_sources(runtime form_costs.cpp page_pool.cpp projection.cpp sizing.cpp step_buffer.cpp
                 step_plan.cpp step_workspace.cpp window.cpp window_sizing.cpp)
set_property(SOURCE projection.cpp PROPERTY COMPILE_DEFINITIONS
             $<$<BOOL:${LATENTIA_WITH_CUDA}>:LATENTIA_WITH_CUDA>)
