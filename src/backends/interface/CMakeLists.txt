latentia_sources(interface current_device.cpp entry.cpp)
