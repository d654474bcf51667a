latentia_sources(cpu amx.cpp avx2.cpp avx512.cpp avx512_bf16.cpp cache_rows.cpp compressor.cpp
                 generic.cpp indexer.cpp kernels.cpp ops.cpp processor.cpp scheduler.cpp)
target_link_libraries(latentia_cpu PRIVATE OpenMP::OpenMP_CXX)
