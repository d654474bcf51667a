#include "latentia/error.hpp"
#include "tools/read.hpp"

namespace latentia::detail {

void read_on_gpu(const void* /*memory*/, std::int64_t /*bytes*/, Stream /*stream*/) {
  throw Error("device is cuda, but Latentia was built without CUDA");
}

}  // namespace latentia::detail
