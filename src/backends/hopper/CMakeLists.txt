latentia_cuda_sources(hopper HOPPER
  decode/code/stacked.cu decode/code/rounded.cu decode/stacking.cu
  decode/code/listed_fp8.cu decode/code/listed_native.cu decode/code/listed_v4.cu
  decode/code/paged_fp8.cu decode/code/paged_native.cu decode/kernels.cu decode/sparse.cu
  indexer/kernels.cu prefill/kernels.cu)
