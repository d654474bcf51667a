// A cached token in any format, written and read value by value.
#pragma once

#include <cstdint>

#include "backends/interface/cache.hpp"

namespace latentia::detail::reference {

void store_token(const Cache& cache, StoredToken token, const TensorView& latent,
                 const TensorView& rope);

// The real value that `token` holds for element `index` of the latent followed by the rotary part.
double stored_value(const Cache& cache, StoredToken token, std::int64_t index);

}  // namespace latentia::detail::reference
