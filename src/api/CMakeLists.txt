latentia_sources(api arguments.cpp attention.cpp config.cpp explain.cpp merge.cpp overlap.cpp self_check.cpp
 workspace.cpp)
