latentia_sources(runtime form_costs.cpp page_pool.cpp sizing.cpp step_buffer.cpp step_plan.cpp
                 step_workspace.cpp window.cpp window_sizing.cpp)
