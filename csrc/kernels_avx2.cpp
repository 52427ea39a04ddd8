// Compiles the kernels for AVX2. Only this file is built with that instruction set.
#include <immintrin.h>

#include "kernels.hpp"

#define GRADWIRE_AVX2

namespace gradwire {
namespace {
constexpr size_t kWidth = 32;
#include "kernels.inl"
}  // namespace

const Kernels kAvx2 = {"avx2", reduce, refill, copy, stream, rewrite, scan, quantize, dequantize};

}  // namespace gradwire
