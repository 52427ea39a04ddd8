// Defines the exception that the core throws, which module.cpp translates for Python.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>

namespace gradwire {

// Selects the class of gradwire.errors that Python raises. `translate_error` in module.cpp lists
// those classes in this order.
enum class ErrorKind : uint32_t { usage, mismatch, timeout, rank, memory };

// Carries a message for the user, and the kind of error that it is.
struct Error : std::runtime_error {
  Error(ErrorKind kind, const std::string& message) : std::runtime_error(message), kind(kind) {}
  ErrorKind kind;
};

inline std::string rank_name(int rank) { return "rank " + std::to_string(rank); }

}  // namespace gradwire
