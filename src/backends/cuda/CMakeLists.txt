latentia_cuda_sources(cuda compressor.cu decode_planner.cu ops.cu sparse_planner.cu)
