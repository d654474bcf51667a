latentia_cuda_sources(hopper_decode HOPPER decode.cu)
latentia_cuda_sources(hopper_prefill HOPPER prefill.cu)
