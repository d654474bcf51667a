latentia_sources(interface current_device.cpp)
