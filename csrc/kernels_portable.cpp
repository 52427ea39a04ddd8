// Compiles the kernels for the baseline instruction set (SSE2 or NEON), and chooses among the sets.
#include "kernels.hpp"

namespace gradwire {
namespace {
constexpr size_t kWidth = 16;
#include "kernels.inl"
}  // namespace

const Kernels kPortable = {"portable", reduce, refill, copy, stream, rewrite, scan, quantize, dequantize};

const Kernels& best_kernels() {
#if defined(__x86_64__)
  // Every processor with AVX2 has F16C, which older compilers cannot ask about.
  if (__builtin_cpu_supports("avx2")) return kAvx2;
#endif
  return kPortable;
}

}  // namespace gradwire
