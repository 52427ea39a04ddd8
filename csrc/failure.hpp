#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>

namespace gradwire {

// Each kind becomes one class of gradwire.errors.
enum class Fault : uint32_t { usage, mismatch, timeout, rank, memory };

struct Failure : std::runtime_error {
  Failure(Fault fault, const std::string& message) : std::runtime_error(message), fault(fault) {}
  Fault fault;
};

inline std::string rank_name(int rank) { return "rank " + std::to_string(rank); }

}  // namespace gradwire
