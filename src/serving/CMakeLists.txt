latentia_sources(serving scheduler.cpp step_buffer.cpp trace.cpp workload.cpp)
