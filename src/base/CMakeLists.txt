latentia_sources(base tensor.cpp)
