latentia_sources(model model.cpp read_config.cpp)
