latentia_sources(layer costs.cpp plan.cpp workspace.cpp)
