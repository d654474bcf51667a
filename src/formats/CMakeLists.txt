latentia_sources(formats format.cpp)
