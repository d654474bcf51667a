// When the running maximum of a softmax moves.
#pragma once

namespace latentia::detail::hopper {

// A row's maximum moves only when a score passes it by this many powers of two, which float16 can
// still hold. Weights are thus first taken against the old maxima, and rarely have to be taken
// again.
constexpr int kRescaleMargin = 15;

// Below 2^margin, so that whether a row's maximum moves never depends on the rows beside it.
constexpr float suspect_weight(int margin) { return 0.99F * static_cast<float>(1 << margin); }

}  // namespace latentia::detail::hopper
