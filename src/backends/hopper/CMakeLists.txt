latentia_cuda_sources(hopper HOPPER decode/code_fp8.cu decode/code_swapped.cu decode/code_wide.cu
                      decode/kernels.cu prefill/kernels.cu)
