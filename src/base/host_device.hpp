// Marks a function of a plain header that GPU kernels call too.
#pragma once

#ifdef __CUDACC__
#define LATENTIA_HOST_DEVICE __host__ __device__
#else
#define LATENTIA_HOST_DEVICE
#endif
