latentia_cuda_sources(hopper_decode HOPPER decode.cu)
