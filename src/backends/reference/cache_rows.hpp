// A cached token in any format, written and read value by value.
#pragma once

#include <cstdint>

#include "backends/interface/cache.hpp"
#include "base/fault.hpp"

namespace latentia::detail::reference {

double from_e4m3(std::uint8_t code);

void store_token(const Cache& cache, StoredToken token, const TensorView& latent,
                 const TensorView& rope);

// The real value that `token` holds for element `index` of the latent followed by the rotary part.
double stored_value(const Cache& cache, StoredToken token, std::int64_t index);

// Whether a request's length is valid, and its length / ratio keys all lie in the cache. If not, it
// reports a fault. `pages` is its row of the block table.
bool keys_exist(const Cache& cache, const TensorView& pages, std::int64_t request,
                std::int64_t length, int max_context, FaultWord* fault, int ratio = 1);

}  // namespace latentia::detail::reference
