// Which kernels there are, which of them can run, and which is chosen.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "latentia/config.hpp"

namespace latentia {

enum class Operation : std::uint8_t {
  decode,
  prefill,
  sparse,
  indexer,
  // A device has one implementation of each of these, so only the self-check names them.
  locate,
  append,
  fused_append,
  gather,
  keep_accepted,
  merge
};

/// How kernels are chosen. Each name is "auto", a back end or a kernel; the most specific wins.
/// Where all are "auto", LATENTIA_DECODE_BACKEND, LATENTIA_PREFILL_BACKEND and LATENTIA_BACKEND
/// are read. Decode's setting covers sparse attention too. Forcing what cannot run is an error.
struct Dispatch {
  std::string backend = "auto";
  std::string decode_backend = "auto";
  std::string prefill_backend = "auto";
  /// A file from `latentia tune`. If empty: LATENTIA_TUNING_TABLE, else this chip's built-in one.
  std::string tuning_table;
};

/// What the host knows of a step.
struct BatchShape {
  int requests = 1;
  int max_q_len = 1;
};

enum class Verdict : std::uint8_t {
  chosen,
  slower,       ///< It can run, but measurements or the rule prefer another.
  excluded,     ///< It can run, but another was forced or it failed the self-check.
  unsupported,  ///< It cannot run this config on this device.
};

struct KernelReport {
  std::string name;
  std::string backend;
  Operation operation = Operation::decode;
  Verdict verdict = Verdict::unsupported;
  std::string reason;
  std::optional<double> slowdown;  ///< The most it was measured to take over the chosen kernel.

  /// What the kernel declares, whatever the config.
  std::vector<CacheFormat> formats;
  std::vector<std::string> features;  ///< The config fields and arguments that it takes.
  int tile_rows = 0;                  ///< The rows that share one pass over the keys, or zero.

  double error_bound = 0;  ///< On a request's relative error. FP8 products raise it.
};

/// One kernel's result in the self-check.
struct KernelCheck {
  std::string name;
  Operation operation = Operation::decode;
  double error = 0;     ///< The largest relative error of a request.
  std::string failure;  ///< Empty if it passed.
};

/// This build's kernels for some operations, and what dispatch makes of it. Nothing is built or
/// run.
std::vector<KernelReport> explain(const Config& config, Device device, const BatchShape& shape = {},
                                  const Dispatch& dispatch = {},
                                  const std::vector<Operation>& operations = {Operation::decode,
                                                                              Operation::prefill});

std::string_view name_of(Operation operation);
std::string_view name_of(Verdict verdict);

}  // namespace latentia
