#include "dispatch/dispatcher.hpp"

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <limits>
#include <set>

#include "base/message.hpp"
#include "dispatch/tuning_table.hpp"

namespace latentia {
namespace detail {
namespace {

constexpr std::array kOperations{Operation::decode, Operation::prefill};

// Measurements are noisy, so they overrule the rule only by more than this factor.
constexpr double kClearWin = 1.02;

std::string environment(const char* name) {
  const char* value = std::getenv(name);  // NOLINT(concurrency-mt-unsafe): nothing here sets any.
  return value == nullptr ? "" : value;
}

}  // namespace

Dispatcher::Dispatcher(const Registry& registry, const Config& config, Device device,
                       const Dispatch& dispatch)
    : registry_(registry), config_(config), device_(registry.info(device)) {
  validate(config);
  const auto enlist = [this](Operation operation, const auto& entries) {
    for (const auto& entry : entries) {
      const std::optional<std::string> refusal = entry.refusal(config_, device_);
      pool(operation).candidates.push_back({entry.name, entry.backend,
                                            refusal ? Verdict::unsupported : Verdict::slower,
                                            refusal.value_or("")});
    }
  };
  enlist(Operation::decode, registry.decode);
  enlist(Operation::prefill, registry.prefill);

  const std::string table =
      dispatch.tuning_table.empty() ? environment("LATENTIA_TUNING_TABLE") : dispatch.tuning_table;
  const std::vector<Measurement> measurements =
      table.empty() ? builtin_measurements(device_.name) : read_tuning_table(table, device_.name);
  for (const Operation operation : kOperations) {
    pool(operation).measurements = measurements_for(measurements, operation, config);
  }

  // The first to name an operation's kernel wins.
  force("decode_backend", dispatch.decode_backend, Operation::decode);
  force("prefill_backend", dispatch.prefill_backend, Operation::prefill);
  force("backend", dispatch.backend, std::nullopt);
  force("LATENTIA_DECODE_BACKEND", environment("LATENTIA_DECODE_BACKEND"), Operation::decode);
  force("LATENTIA_PREFILL_BACKEND", environment("LATENTIA_PREFILL_BACKEND"), Operation::prefill);
  force("LATENTIA_BACKEND", environment("LATENTIA_BACKEND"), std::nullopt);
}

void Dispatcher::force(const char* source, std::string_view name, std::optional<Operation> only) {
  if (name.empty() || name == "auto") return;
  const auto is_named = [name](const Candidate& candidate) {
    return candidate.name == name || candidate.backend == name;
  };
  const auto is_backend = [name](const Pool& kernels) {
    return std::ranges::count(kernels.candidates, name, &Candidate::backend) != 0;
  };
  // A back end forces both operations even if it lacks one, so that none falls back in silence.
  const bool whole_backend = !only && std::ranges::any_of(pools_, is_backend);
  bool known = false;
  std::set<std::string_view> valid;
  for (const Operation operation : kOperations) {
    if (only && operation != *only) continue;
    Pool& kernels = pool(operation);
    for (const Candidate& candidate : kernels.candidates) {
      valid.insert({candidate.backend, candidate.name});
    }
    if (!whole_backend && std::ranges::none_of(kernels.candidates, is_named)) continue;
    known = true;
    if (!kernels.forced.empty()) continue;
    kernels.forced = name;
    kernels.forced_by = message(source, " is '", name, "'");
    kernels.required = !whole_backend;
    for (Candidate& candidate : kernels.candidates) {
      if (candidate.verdict == Verdict::slower && !is_named(candidate)) {
        candidate.verdict = Verdict::excluded;
        candidate.reason = kernels.forced_by;
      }
    }
  }
  if (known) return;
  std::string list = "auto";
  for (const std::string_view choice : valid) append_item(list, choice);
  fail(source, " is '", name, "'; in this build it must be one of ", list);
}

const DeviceOps& Dispatcher::ops() const {
  const DeviceType type = device_.device.type;
  if (const auto index = by_rule(Operation::decode, 1)) {
    const std::string_view backend = registry_.decode[*index].backend;
    for (const OpsEntry& entry : registry_.ops) {
      if (entry.device == type && entry.backend == backend) return *entry.ops;
    }
  }
  return registry_.ops_for(type);
}

void Dispatcher::require_runnable() const {
  for (const Operation operation : kOperations) {
    const bool required = operation == Operation::decode || pool(operation).required;
    if (required && !by_rule(operation, 1)) refuse(operation);
  }
}

void Dispatcher::refuse(Operation operation) const {
  const Pool& kernels = pool(operation);
  std::string text = message("no ", name_of(operation), " kernel can run this config on ",
                             name_of(device_.device));
  if (!kernels.forced.empty()) text += " when " + kernels.forced_by;
  for (const Candidate& candidate : kernels.candidates) {
    if (kernels.forced.empty() || kernels.forced == candidate.name ||
        kernels.forced == candidate.backend) {
      text += message("\n  ", candidate.name, ": ", candidate.reason);
    }
  }
  throw Error(text);
}

std::int64_t Dispatcher::rows(const BatchShape& shape) const {
  return static_cast<std::int64_t>(config_.heads) * std::max(shape.max_q_len, 1);
}

const Measurement* Dispatcher::measurement(Operation operation, const BatchShape& shape) const {
  const int requests = operation == Operation::prefill ? 1 : shape.requests;
  return nearest(pool(operation).measurements, rows(shape), requests);
}

// The first back end that can run, and the best tile in it. The back end does not depend on the
// batch, and with batch_invariant all its tiles give the same bits.
std::optional<std::size_t> Dispatcher::by_rule(Operation operation, std::int64_t rows) const {
  const std::vector<Candidate>& candidates = pool(operation).candidates;
  std::optional<std::size_t> best;
  for (std::size_t index = 0; index < candidates.size(); ++index) {
    const Candidate& candidate = candidates[index];
    if (candidate.verdict != Verdict::slower) continue;
    if (!best || (candidate.backend == candidates[*best].backend &&
                  tile_rank(candidate.name, rows) < tile_rank(candidates[*best].name, rows))) {
      best = index;
    }
  }
  return best;
}

std::optional<std::size_t> Dispatcher::choose(Operation operation, const BatchShape& shape) const {
  const std::vector<Candidate>& candidates = pool(operation).candidates;
  std::optional<std::size_t> best = by_rule(operation, rows(shape));
  const Measurement* measured = measurement(operation, shape);
  if (!best || measured == nullptr) return best;
  // The most that a kernel loses to any that could run in its place.
  const auto worst_loss = [&](const Candidate& candidate) {
    std::optional<double> worst;
    for (const Candidate& other : candidates) {
      if (other.verdict != Verdict::slower) continue;
      worst = std::max(worst, measured->slowdown(candidate.name, other.name));
    }
    return worst;
  };
  // A kernel without a time is unknown, not slow: if it is the rule's choice, the rule stands.
  const std::optional<double> rule_loss = worst_loss(candidates[*best]);
  if (!rule_loss || *rule_loss <= kClearWin) return best;
  double loss_to_beat = *rule_loss / kClearWin;
  for (std::size_t index = 0; index < candidates.size(); ++index) {
    if (candidates[index].verdict != Verdict::slower) continue;
    if (const auto loss = worst_loss(candidates[index]); loss && *loss < loss_to_beat) {
      best = index;
      loss_to_beat = *loss;
    }
  }
  return best;
}

std::optional<std::size_t> Dispatcher::choose_sparse() const {
  return by_rule(Operation::decode, config_.heads);
}

std::vector<std::size_t> Dispatcher::reachable(Operation operation) const {
  // The choice changes only within the rule's range, or at the size of a measured shape.
  std::set<int> q_lens{1, std::numeric_limits<int>::max()};
  std::set<int> batches{1};
  for (int q_len = 2; q_len <= kMostRowsToFit / config_.heads; ++q_len) q_lens.insert(q_len);
  for (const Measurement& measured : pool(operation).measurements) {
    q_lens.insert({measured.rows / config_.heads, measured.rows / config_.heads + 1});
    batches.insert(measured.requests);
  }
  std::set<std::size_t> found;
  if (const auto index = choose_sparse(); index && operation == Operation::decode) {
    found.insert(*index);
  }
  for (const int q_len : q_lens) {
    for (const int requests : batches) {
      if (const auto index = choose(operation, {requests, q_len})) found.insert(*index);
    }
  }
  return {found.begin(), found.end()};
}

void Dispatcher::bar(Operation operation, std::size_t index, const std::string& failure) {
  Candidate& candidate = pool(operation).candidates.at(index);
  candidate.verdict = Verdict::excluded;
  candidate.reason = "it failed the self-check: " + failure;
}

std::vector<KernelReport> Dispatcher::report(const BatchShape& shape) const {
  std::vector<KernelReport> reports;
  for (const Operation operation : kOperations) {
    const Pool& kernels = pool(operation);
    const std::optional<std::size_t> chosen = choose(operation, shape);
    const Measurement* measured = measurement(operation, shape);
    for (std::size_t index = 0; index < kernels.candidates.size(); ++index) {
      const Candidate& candidate = kernels.candidates[index];
      KernelReport& report = reports.emplace_back(
          KernelReport{std::string(candidate.name), std::string(candidate.backend), operation,
                       index == chosen ? Verdict::chosen : candidate.verdict, candidate.reason});
      if (candidate.verdict != Verdict::slower) continue;
      if (chosen && measured != nullptr) {
        report.slowdown = measured->slowdown(candidate.name, kernels.candidates[*chosen].name);
      }
      if (index != chosen) {
        report.reason = report.slowdown ? message("measured at up to ",
                                                  std::round(*report.slowdown * 100) / 100,
                                                  " times the chosen kernel's time")
                                        : "not measured here; the rule ranks it lower";
      } else if (!kernels.forced.empty()) {
        report.reason = kernels.forced_by;
      } else {
        report.reason = report.slowdown ? "no kernel measured clearly better" : "first by the rule";
      }
    }
  }
  return reports;
}

std::string Dispatcher::describe(const BatchShape& shape) const {
  std::vector<KernelReport> reports = report(shape);
  std::ranges::stable_sort(reports, {}, [](const KernelReport& kernel) {
    return std::pair(kernel.operation, kernel.verdict);
  });
  std::string text = message(name_of(device_.device), " (", device_.name, "), requests ",
                             shape.requests, ", max_q_len ", shape.max_q_len);
  for (const KernelReport& kernel : reports) {
    text += message("\n", name_of(kernel.operation), ": ", kernel.name, " is ",
                    name_of(kernel.verdict), ": ", kernel.reason);
  }
  return text;
}

}  // namespace detail

std::vector<KernelReport> explain(const Config& config, Device device, const BatchShape& shape,
                                  const Dispatch& dispatch) {
  return detail::Dispatcher(detail::builtin_registry(), config, device, dispatch).report(shape);
}

std::string_view name_of(Operation operation) {
  return operation == Operation::decode ? "decode" : "prefill";
}

std::string_view name_of(Verdict verdict) {
  constexpr std::array kNames{"chosen", "slower", "excluded", "unsupported"};
  return kNames.at(static_cast<std::size_t>(verdict));
}

}  // namespace latentia
