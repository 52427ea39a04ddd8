// The loops that touch tensor data, compiled once per instruction set.
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

namespace gradwire {

// Python reads both lists of names, so a name's position is its code.
enum class Type : uint8_t { f32, f64, f16, bf16, i8, i16, i32, i64, u8, u16, u32, u64 };
inline constexpr const char* kTypeNames[] = {"float32", "float64", "float16", "bfloat16",
                                             "int8",    "int16",   "int32",   "int64",
                                             "uint8",   "uint16",  "uint32",  "uint64"};
inline constexpr size_t kTypeBytes[] = {4, 8, 2, 2, 1, 2, 4, 8, 1, 2, 4, 8};

enum class Op : uint8_t { sum, avg, min, max, product };
inline constexpr const char* kOpNames[] = {"sum", "avg", "min", "max", "product"};

inline constexpr size_t kLine = 64;
inline constexpr int kRewriteKernels = 4;

// Moves a lane's contents to `result`, unless that is null, and refills it from `next`.
struct Swap {
  char* lane;
  char* result;
  const char* next;
  size_t bytes;
};

// Combines `count` elements of `parts[0..n)`, in that order.
struct Reduction {
  char* const* parts;
  int n;
  size_t count;
  char* out;     // where the result goes; null overwrites every part with it
  uint64_t hot;  // bit i % 64: part i was just written by another core, and is in its cache
  // Done in the same pass, each line after it has been reduced. Both loops wait for memory, and
  // together they wait only once.
  Swap beside = {};
};

struct Kernels {
  const char* name;
  void (*reduce)(Type, Op, const Reduction&);
  void (*swap)(Swap);
  // Copies into or out of a slot that the peers have in their caches.
  void (*copy)(char* to, const char* from, size_t bytes);
  // Inverts every bit in place: the least that an all-reduce can do, and so its limit.
  void (*rewrite)(int kernel, char* data, size_t bytes);
  // Only reads: the least that the server of a fetch can do. The result keeps the loop alive.
  uint8_t (*scan)(const char* data, size_t bytes);
};

extern const Kernels kPortable;
#if defined(__x86_64__)
extern const Kernels kAvx2;
#endif

// AVX-512 is left out on purpose: these loops wait for memory, and it measured no faster.
const Kernels& best_kernels();

}  // namespace gradwire
