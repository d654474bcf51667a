latentia_sources(model families.cpp model.cpp read_config.cpp read_layers.cpp read_rotary.cpp
                 read_windowed.cpp window.cpp)
