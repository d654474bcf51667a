// Compiles a region of a file for an instruction set that the processor may lack.
//
// A compiler flag would also apply to the inline functions of every header, and the linker could
// then pick that copy for the whole program. The headers that the vector code uses are therefore
// included here, before the region, and everything inside it is a template over a file-local type.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <limits>

#include "backends/cpu/instruction_set.hpp"

#ifdef __x86_64__
#include <immintrin.h>
#endif

#define LATENTIA_PRAGMA(text) _Pragma(#text)

#ifdef __clang__
#define LATENTIA_BEGIN_TARGET(features) \
  LATENTIA_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define LATENTIA_END_TARGET LATENTIA_PRAGMA(clang attribute pop)
#else
#define LATENTIA_BEGIN_TARGET(features) \
  LATENTIA_PRAGMA(GCC push_options) LATENTIA_PRAGMA(GCC target(features))
#define LATENTIA_END_TARGET LATENTIA_PRAGMA(GCC pop_options)
#endif
