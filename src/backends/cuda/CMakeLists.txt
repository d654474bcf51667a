latentia_cuda_sources(cuda decode_plan.cu ops.cu)
