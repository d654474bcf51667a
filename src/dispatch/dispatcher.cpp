#include "dispatch/dispatcher.hpp"

#include <algorithm>
#include <limits>
#include <set>

#include "base/message.hpp"
#include "dispatch/tuning_table.hpp"

namespace latentia::detail {
namespace {

// The option is only a permission, so a report says whether its kernel takes it up.
void note_fp8_products(KernelReport& report) {
  if (report.verdict == Verdict::unsupported) return;
  if (std::ranges::count(report.features, name_of(Feature::fp8_products)) == 0) {
    report.reason += "; it stays exact with fp8_products";
    return;
  }
  report.reason += "; it runs FP8 products";
  report.error_bound = kFp8ProductsErrorBound;
}

}  // namespace

Dispatcher::Dispatcher(const Registry& registry, const Config& config, const DeviceInfo& device,
                       const Dispatch& dispatch)
    : registry_(registry), config_(config), device_(device) {
  const std::string table =
      dispatch.tuning_table.empty() ? environment("LATENTIA_TUNING_TABLE") : dispatch.tuning_table;
  const std::vector<Measurement> measurements =
      table.empty() ? builtin_measurements(device_.name) : read_tuning_table(table, device_.name);
  for (const Operation operation : kAttentionOperations) {
    slots_.push_back({KernelPool(operation, registry.kernels, config, device),
                      measurements_for(measurements, operation, config)});
  }

  // The first setting that names an operation's kernel wins. Decode's also covers sparse attention.
  using enum Operation;
  force("decode_backend", dispatch.decode_backend, {decode, sparse});
  force("prefill_backend", dispatch.prefill_backend, {prefill});
  force("backend", dispatch.backend, {decode, prefill, sparse});
  force("LATENTIA_DECODE_BACKEND", environment("LATENTIA_DECODE_BACKEND"), {decode, sparse});
  force("LATENTIA_PREFILL_BACKEND", environment("LATENTIA_PREFILL_BACKEND"), {prefill});
  force("LATENTIA_BACKEND", environment("LATENTIA_BACKEND"), {decode, prefill, sparse});
}

void Dispatcher::force(const char* source, std::string_view name,
                       std::initializer_list<Operation> scope) {
  if (name.empty() || name == "auto") return;
  // A setting for all operations may name a kernel of the indexer, and then forces only that.
  if (scope.size() == kAttentionOperations.size() && has_kernel(registry_.indexers, name)) return;
  std::set<std::string_view> valid;
  for (const Operation operation : scope) valid.merge(slot(operation).pool.names());
  if (!valid.contains(name)) refuse_name(source, name, valid);
  // Naming a back end forces it even for an operation that it lacks, so that nothing falls back to
  // another back end in silence.
  const bool is_backend = std::ranges::any_of(
      scope, [&](Operation operation) { return slot(operation).pool.has_backend(name); });
  for (const Operation operation : scope) {
    Slot& own = slot(operation);
    if (own.is_forced || !(is_backend || own.pool.names().contains(name))) continue;
    own.pool.force(source, name);
    own.is_forced = true;
    own.is_required = operation == Operation::prefill && (scope.size() == 1 || !is_backend);
  }
}

const DeviceOps& Dispatcher::ops() const {
  const auto index = slot(main_operation()).pool.choose();
  return registry_.ops_beside(device_.device.type,
                              index ? registry_.kernels[*index].traits.backend : "");
}

void Dispatcher::require_runnable() const {
  if (!choose(main_operation())) refuse(main_operation());
  for (const Slot& own : slots_) {
    if (own.is_required && !own.pool.choose()) own.pool.refuse();
  }
}

// In sparse attention each token has its own keys, so only its heads share a pass over them.
std::int64_t Dispatcher::rows(Operation operation, const BatchShape& shape) const {
  const int tokens = operation == Operation::sparse ? 1 : std::max(shape.max_q_len, 1);
  return static_cast<std::int64_t>(config_.heads) * tokens;
}

const Measurement* Dispatcher::measurement(Operation operation, const BatchShape& shape) const {
  const int requests = operation == Operation::prefill ? 1 : shape.requests;
  return nearest(slot(operation).measurements, rows(operation, shape), requests);
}

std::optional<std::size_t> Dispatcher::choose(Operation operation, const BatchShape& shape) const {
  return slot(operation).pool.choose(rows(operation, shape), measurement(operation, shape));
}

std::vector<std::size_t> Dispatcher::reachable(Operation operation) const {
  // The choice changes only within the rule's range, or at the size of a measured shape.
  std::set<int> q_lens{1, std::numeric_limits<int>::max()};
  std::set<int> batches{1};
  for (int q_len = 2; q_len <= kMostRowsToFit / config_.heads; ++q_len) q_lens.insert(q_len);
  for (const Measurement& measured : slot(operation).measurements) {
    q_lens.insert({measured.rows / config_.heads, measured.rows / config_.heads + 1});
    batches.insert(measured.requests);
  }
  std::set<std::size_t> found;
  for (const int q_len : q_lens) {
    for (const int requests : batches) {
      if (const auto index = choose(operation, {requests, q_len})) found.insert(*index);
    }
  }
  return {found.begin(), found.end()};
}

void Dispatcher::bar(std::size_t index, const std::string& failure) {
  slot(registry_.kernels.at(index).traits.operation).pool.bar(index, failure);
}

std::vector<KernelReport> Dispatcher::report(Operation operation, const BatchShape& shape) const {
  std::vector<KernelReport> reports =
      slot(operation).pool.report(rows(operation, shape), measurement(operation, shape));
  if (config_.fp8_products && operation == Operation::decode) {
    for (KernelReport& report : reports) note_fp8_products(report);
  }
  return reports;
}

std::string Dispatcher::describe(const BatchShape& shape) const {
  std::string text = message(name_of(device_.device), " (", device_.name, "), requests ",
                             shape.requests, ", max_q_len ", shape.max_q_len);
  for (const Operation operation : kAttentionOperations) {
    text += detail::describe(report(operation, shape));
  }
  return text;
}

}  // namespace latentia::detail
