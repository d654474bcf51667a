#include "api/faults.hpp"

#include "backends/interface/current_device.hpp"
#include "base/message.hpp"

namespace latentia::detail {
namespace {

std::string describe(const Fault& fault, int max_context) {
  switch (fault.kind) {
    case FaultKind::q_indptr:
      return message("request ", fault.index, " ends at row ", fault.value, " in q_indptr, which",
                     " must not be negative, fall, or pass the number of query rows");
    case FaultKind::kv_indptr:
      return message("request ", fault.index, " ends at row ", fault.value, " in kv_indptr, which",
                     " must not be negative, fall, or pass the number of key rows");
    case FaultKind::kv_len:
      return message("request ", fault.index, " has a length of ", fault.value, " keys; it must",
                     " not be negative, or pass its row of block_table or max_context (",
                     max_context, ")");
    case FaultKind::page:
      return message("request ", fault.index, " has page ", fault.value,
                     " in block_table, which is outside the cache");
    case FaultKind::slot:
      return message("token ", fault.index, " has slot ", fault.value,
                     " in slots or indices, which is outside the cache");
    case FaultKind::stale_plan:
      return "a captured decode met a plan that was made for another kernel; capture plan and"
             " decode together, or plan with the same max_q_len, shared_prefixes and number of"
             " requests";
  }
  return "the workspace was overwritten; it must belong to one Attention or Indexer alone";
}

}  // namespace

void throw_any_fault(const DeviceOps& ops, Device device, FaultWord* fault, int max_context) {
  const CurrentDevice current(ops, device);
  FaultWord word = 0;
  ops.download(&word, fault, sizeof word);
  if (word == 0) return;
  ops.zero(fault, sizeof word);
  throw Error(describe(Fault::unpack(word), max_context));
}

}  // namespace latentia::detail
