latentia_sources(reference attention.cpp cache_rows.cpp elements.cpp indexer.cpp ops.cpp)
