latentia_cuda_sources(cuda decode_planner.cu ops.cu)
