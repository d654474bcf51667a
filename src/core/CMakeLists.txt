latentia_sources(core arguments.cpp attention.cpp config.cpp device.cpp merge.cpp tensor.cpp workspace.cpp)
