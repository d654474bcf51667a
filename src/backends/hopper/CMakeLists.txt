latentia_cuda_sources(hopper_decode HOPPER decode.cu decode_fp8.cu decode_swapped.cu decode_wide.cu)
latentia_cuda_sources(hopper_prefill HOPPER prefill.cu)
