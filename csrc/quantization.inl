// Rounds blocks of floats to 8 or 4 bits, and back. It is part of kernels.inl.
//
// src/gradwire/comm/quantization/codec.py describes the format, and has the plain version that
// this must match bit for bit.

using Floats = Vector<float, kWidth / 4>;
using Ints = Vector<int32_t, kWidth / 4>;
using Unsigned = Vector<uint32_t, kWidth / 4>;
constexpr size_t kFloats = kWidth / 4;

// Adding this to a small float rounds it to a whole number, which is then in the sum's lowest bits.
constexpr float kRounder = 0x1.8p23f;
// The bits of 2^-100 and of 2^127. Between them a block's scale neither vanishes nor overflows.
constexpr int32_t kSmallest = 27 << 23, kLargest = 254 << 23;
constexpr uint32_t kNaN = 0x7fc00000;

template <class V>
inline V read_vector(const void* from) {
  V vector;
  __builtin_memcpy(&vector, from, sizeof vector);
  return vector;
}

template <class V>
inline void write_vector(void* to, V vector) {
  __builtin_memcpy(to, &vector, sizeof vector);
}

// Returns the bits of a block's largest magnitude. As integers, NaN and infinity are the largest.
inline int32_t largest_magnitude(const float* block) {
  Ints largest = {};
  for (size_t i = 0; i < kBlock; i += kFloats) {
    Ints magnitude = read_vector<Ints>(block + i) & 0x7fffffff;
    largest = magnitude > largest ? magnitude : largest;
  }
  int32_t result = 0;
  for (size_t i = 0; i < kFloats; ++i) result = largest[i] > result ? largest[i] : result;
  return result;
}

template <int Bits>
void quantize_blocks(float* values, uint32_t* encoded, size_t blocks) {
  constexpr size_t words = kBlock * Bits / 32;
  for (; blocks; --blocks, values += kBlock, encoded += 1 + words) {
    const int32_t largest = largest_magnitude(values);
    if (largest < kSmallest || largest >= kLargest) {
      __builtin_memset(encoded, 0, 4 * (1 + words));
      if (largest < kSmallest) continue;
      encoded[0] = kNaN;
      __builtin_memset(values, 0, 4 * kBlock);
      continue;
    }
    const float scale = bit_cast<float>(largest) / ((1 << (Bits - 1)) - 1);
    encoded[0] = bit_cast<uint32_t>(scale);
    for (size_t word = 0; word < words; word += kFloats) {
      Unsigned packed = {};
      for (int field = 0; field < 32 / Bits; ++field) {
        float* at = values + field * words + word;
        const Floats exact = read_vector<Floats>(at), rounded = exact / scale + kRounder;
        packed |= (bit_cast<Unsigned>(rounded) & ((1u << Bits) - 1)) << (field * Bits);
        write_vector(at, exact - (rounded - kRounder) * scale);
      }
      write_vector(encoded + 1 + word, packed);
    }
  }
}

template <int Bits, bool Add>
void dequantize_blocks(const uint32_t* encoded, float* values, size_t blocks) {
  constexpr size_t words = kBlock * Bits / 32;
  for (; blocks; --blocks, values += kBlock, encoded += 1 + words) {
    const float scale = bit_cast<float>(encoded[0]);
    for (int field = 0; field < 32 / Bits; ++field) {
      for (size_t word = 0; word < words; word += kFloats) {
        const Unsigned on_top = read_vector<Unsigned>(encoded + 1 + word) << (32 - Bits * (field + 1));
        const Floats decoded = __builtin_convertvector(bit_cast<Ints>(on_top) >> (32 - Bits), Floats) * scale;
        float* at = values + field * words + word;
        write_vector(at, Add ? read_vector<Floats>(at) + decoded : decoded);
      }
    }
  }
}

void quantize(int bits, float* values, uint32_t* encoded, size_t blocks) {
  (bits == 8 ? quantize_blocks<8> : quantize_blocks<4>)(values, encoded, blocks);
}

void dequantize(int bits, const uint32_t* encoded, float* values, size_t blocks, bool add) {
  auto adding = bits == 8 ? dequantize_blocks<8, true> : dequantize_blocks<4, true>;
  auto writing = bits == 8 ? dequantize_blocks<8, false> : dequantize_blocks<4, false>;
  (add ? adding : writing)(encoded, values, blocks);
}
