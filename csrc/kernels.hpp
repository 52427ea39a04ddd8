// Declares the kernels: the loops that touch tensor data, compiled once for each instruction set.
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

namespace gradwire {

// The element types and the reduction operators. Python takes a name's position in its list as its
// code, so each list must keep the order of its enum.
enum class Type : uint8_t { f32, f64, f16, bf16, i8, i16, i32, i64, u8, u16, u32, u64 };
inline constexpr const char* kTypeNames[] = {"float32", "float64", "float16", "bfloat16",
                                             "int8",    "int16",   "int32",   "int64",
                                             "uint8",   "uint16",  "uint32",  "uint64"};
inline constexpr size_t kTypeBytes[] = {4, 8, 2, 2, 1, 2, 4, 8, 1, 2, 4, 8};

enum class Op : uint8_t { sum, avg, min, max, product };
inline constexpr const char* kOpNames[] = {"sum", "avg", "min", "max", "product"};

inline constexpr size_t kLine = 64;
// From this length on, a tensor is written past the caches, which it would only flush.
inline constexpr size_t kStreamBytes = 8 << 20;
// The number of variants of `Kernels::rewrite`.
inline constexpr int kRewriteKernels = 4;
// How many values of a quantised tensor share one scale.
inline constexpr size_t kBlock = 256;

// Describes one pass over `bytes` of a channel, which copies its contents to `result`, unless that
// is null, and replaces them with those of `next`.
struct Refill {
  char* channel;
  char* result;
  const char* next;
  size_t bytes;
};

// Describes a reduction of `count` elements of `parts[0..n)`, which are combined in that order.
struct Reduction {
  char* const* parts;
  int n;
  size_t count;
  // Where the result goes. If it is null, the result overwrites every part.
  char* out;
  // Bit i % 64 is set if another core has just written part i, which is therefore in that core's
  // cache. It only selects how the part is prefetched.
  uint64_t peer_cached;
  // A refill to do in the same pass, each cache line after it has been reduced. Both loops wait for
  // memory, and fused they wait only once.
  Refill fused = {};
};

// Holds the kernels of one instruction set.
struct Kernels {
  // Returns the kernel that copies the pieces of a tensor of `total` bytes to their final place.
  auto copy_for(size_t total) const { return total >= kStreamBytes ? stream : copy; }

  const char* name;
  void (*reduce)(Type, Op, const Reduction&);
  void (*refill)(Refill);
  // Copies into or out of a slot that the peers have in their caches.
  void (*copy)(char* to, const char* from, size_t bytes);
  // Copies with stores that bypass the caches, where the instruction set has them.
  void (*stream)(char* to, const char* from, size_t bytes);
  // Inverts every bit in place, with the variant numbered `kernel`. No all-reduce can do less work,
  // so benchmarks time this as its hardware limit.
  void (*rewrite)(int kernel, char* data, size_t bytes);
  // Reads every byte, which is the least that the sender of a tensor can do. It returns their
  // bitwise OR, so that the compiler cannot remove the loop.
  uint8_t (*scan)(const char* data, size_t bytes);
  // Rounds blocks to 8 or 4 `bits`, and leaves in `values` what the rounding lost.
  void (*quantize)(int bits, float* values, uint32_t* encoded, size_t blocks);
  // Writes the values of encoded blocks to `values`, or adds them to it.
  void (*dequantize)(int bits, const uint32_t* encoded, float* values, size_t blocks, bool add);
};

extern const Kernels kPortable;
#if defined(__x86_64__)
extern const Kernels kAvx2;
#endif

// Returns the fastest kernels that this processor can run. AVX-512 is left out on purpose: these
// loops wait for memory, and it measured no faster.
const Kernels& best_kernels();

}  // namespace gradwire
