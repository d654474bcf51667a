latentia_sources(reference attention.cpp elements.cpp ops.cpp)
