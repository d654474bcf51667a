latentia_sources(core config.cpp tensor.cpp)
