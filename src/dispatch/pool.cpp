#include "dispatch/pool.hpp"

#include <algorithm>
#include <cmath>
#include <cstdlib>

#include "base/message.hpp"

namespace latentia {
namespace detail {
namespace {

// Measurements are noisy, so they overrule the rule only by more than this factor.
constexpr double kClearWin = 1.02;

KernelReport report_of(const KernelTraits& traits) {
  KernelReport report{.name = std::string(traits.name),
                      .backend = std::string(traits.backend),
                      .operation = traits.operation,
                      .formats = traits.formats.members(),
                      .tile_rows = traits.tile_rows,
                      .error_bound = traits.error_bound};
  for (const Feature feature : traits.features.members()) {
    report.features.emplace_back(name_of(feature));
  }
  return report;
}

}  // namespace

std::set<std::string_view> KernelPool::names() const {
  std::set<std::string_view> names;
  for (const Candidate& candidate : candidates_) {
    names.insert({candidate.traits.backend, candidate.traits.name});
  }
  return names;
}

bool KernelPool::has_backend(std::string_view name) const {
  return std::ranges::any_of(
      candidates_, [name](const Candidate& candidate) { return candidate.traits.backend == name; });
}

void KernelPool::force(std::string_view source, std::string_view name) {
  if (!forced_.empty()) return;
  forced_ = name;
  forced_by_ = message(source, " is '", name, "'");
  for (Candidate& candidate : candidates_) {
    if (candidate.is_eligible() && !candidate.is_named(name)) {
      candidate.verdict = Verdict::excluded;
      candidate.reason = forced_by_;
    }
  }
}

void KernelPool::bar(std::size_t index, const std::string& failure) {
  Candidate& candidate = *std::ranges::find(candidates_, index, &Candidate::index);
  candidate.verdict = Verdict::excluded;
  candidate.reason = "it failed the self-check: " + failure;
}

// Takes the first back end that can run the config, and its best tile size for these rows. The back
// end thus does not depend on the batch. With batch_invariant, all its tiles give the same bits.
const KernelPool::Candidate* KernelPool::by_rule(std::int64_t rows) const {
  const Candidate* best = nullptr;
  for (const Candidate& candidate : candidates_) {
    if (!candidate.is_eligible()) continue;
    if (best == nullptr ||
        (candidate.traits.backend == best->traits.backend &&
         tile_rank(candidate.traits.tile_rows, rows) < tile_rank(best->traits.tile_rows, rows))) {
      best = &candidate;
    }
  }
  return best;
}

const KernelPool::Candidate* KernelPool::best(std::int64_t rows,
                                              const Measurement* measured) const {
  const Candidate* best = by_rule(rows);
  if (best == nullptr || measured == nullptr) return best;
  // A kernel's largest slowdown against any other that could run in its place.
  const auto worst_loss = [&](const Candidate& candidate) {
    std::optional<double> worst;
    for (const Candidate& other : candidates_) {
      if (!other.is_eligible()) continue;
      worst = std::max(worst, measured->slowdown(candidate.traits.name, other.traits.name));
    }
    return worst;
  };
  // A kernel that was not measured may well be fast, so the rule's choice stands if it has no time.
  const std::optional<double> rule_loss = worst_loss(*best);
  if (!rule_loss || *rule_loss <= kClearWin) return best;
  double loss_to_beat = *rule_loss / kClearWin;
  for (const Candidate& candidate : candidates_) {
    if (!candidate.is_eligible()) continue;
    if (const auto loss = worst_loss(candidate); loss && *loss < loss_to_beat) {
      best = &candidate;
      loss_to_beat = *loss;
    }
  }
  return best;
}

std::optional<std::size_t> KernelPool::choose(std::int64_t rows,
                                              const Measurement* measured) const {
  const Candidate* chosen = best(rows, measured);
  return chosen == nullptr ? std::nullopt : std::optional(chosen->index);
}

void KernelPool::refuse() const {
  std::string text =
      message("no ", name_of(operation_), " kernel can run this config on ", name_of(device_));
  if (!forced_.empty()) text += " when " + forced_by_;
  for (const Candidate& candidate : candidates_) {
    if (forced_.empty() || candidate.is_named(forced_)) {
      text += message("\n  ", candidate.traits.name, ": ", candidate.reason);
    }
  }
  throw Error(text);
}

std::vector<KernelReport> KernelPool::report(std::int64_t rows, const Measurement* measured) const {
  const Candidate* chosen = best(rows, measured);
  std::vector<KernelReport> reports;
  for (const Candidate& candidate : candidates_) {
    KernelReport& report = reports.emplace_back(report_of(candidate.traits));
    report.verdict = &candidate == chosen ? Verdict::chosen : candidate.verdict;
    report.reason = candidate.reason;
    if (!candidate.is_eligible()) continue;
    if (chosen != nullptr && measured != nullptr) {
      report.slowdown = measured->slowdown(candidate.traits.name, chosen->traits.name);
    }
    if (&candidate != chosen) {
      report.reason = report.slowdown
                          ? message("measured at up to ", std::round(*report.slowdown * 100) / 100,
                                    " times the chosen kernel's time")
                          : "not measured here; the rule ranks it lower";
    } else if (!forced_.empty()) {
      report.reason = forced_by_;
    } else {
      report.reason = report.slowdown ? "no kernel measured clearly better" : "first by the rule";
    }
  }
  return reports;
}

std::string environment(const char* name) {
  const char* value = std::getenv(name);  // NOLINT(concurrency-mt-unsafe): nothing here sets any.
  return value == nullptr ? "" : value;
}

void refuse_name(std::string_view source, std::string_view name,
                 const std::set<std::string_view>& valid) {
  std::string list = "auto";
  for (const std::string_view choice : valid) append_item(list, choice);
  fail(source, " is '", name, "'; in this build it must be one of ", list);
}

std::string describe(std::vector<KernelReport> reports) {
  std::ranges::stable_sort(reports, {}, [](const KernelReport& kernel) {
    return std::pair(kernel.operation, kernel.verdict);
  });
  std::string text;
  for (const KernelReport& kernel : reports) {
    text += message("\n", name_of(kernel.operation), ": ", kernel.name, " is ",
                    name_of(kernel.verdict), ": ", kernel.reason);
  }
  return text;
}

}  // namespace detail

std::string_view name_of(Verdict verdict) {
  constexpr std::array kNames{"chosen", "slower", "excluded", "unsupported"};
  return kNames.at(static_cast<std::size_t>(verdict));
}

}  // namespace latentia
