latentia_sources(memory page_pool.cpp sizing.cpp)
