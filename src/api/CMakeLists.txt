latentia_sources(api arguments.cpp attention.cpp compressor.cpp config.cpp explain.cpp faults.cpp
                 indexer.cpp merge.cpp overlap.cpp workspace.cpp)
add_subdirectory(self_check)
