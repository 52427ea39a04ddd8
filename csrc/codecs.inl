// Converts each element type between its stored form and the form in which it is computed. It is
// part of kernels.inl.
//
// A codec is a struct that does so for one type. It has `Sum` (a vector to compute in), `Element`
// (one element of that), `Packed` (the same elements as stored), and the conversions `widen` and
// `narrow`.

// Names the compiler's vector of N elements of T.
template <class T, size_t N>
struct VectorOf {
  typedef T type __attribute__((vector_size(sizeof(T) * N)));
};
template <class T, size_t N>
using Vector = typename VectorOf<T, N>::type;

// Reinterprets the bits of a value, as C++20's `std::bit_cast` does.
template <class To, class From>
inline To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  __builtin_memcpy(&to, &from, sizeof to);
  return to;
}

// Converts a type that the compiler supports natively, which is computed as `Wide`.
template <class Stored, class Wide = Stored>
struct Native {
  using Element = Wide;
  using Sum = Vector<Wide, kWidth / sizeof(Wide)>;
  using Packed = Vector<Stored, kWidth / sizeof(Wide)>;
  static Sum widen(Packed p) { return __builtin_convertvector(p, Sum); }
  static Packed narrow(Sum s) { return __builtin_convertvector(s, Packed); }
};

// Holds what the 16-bit float codecs share. Both compute in float32. `unpack` and `pack` move
// the raw bits between 16-bit and 32-bit elements.
struct Float16Base {
  using Element = float;
  using Sum = Vector<float, kWidth / 4>;
  using Words = Vector<uint32_t, kWidth / 4>;
  using Packed = Vector<uint16_t, kWidth / 4>;
#ifdef GRADWIRE_AVX2
  static Words unpack(Packed p) {
    return bit_cast<Words>(_mm256_cvtepu16_epi32(bit_cast<__m128i>(p)));
  }
  static Packed pack(Words w) {
    auto v = bit_cast<__m256i>(w);
    return bit_cast<Packed>(
        _mm_packus_epi32(_mm256_castsi256_si128(v), _mm256_extracti128_si256(v, 1)));
  }
#else
  static Words unpack(Packed p) { return __builtin_convertvector(p, Words); }
  static Packed pack(Words w) { return __builtin_convertvector(w, Packed); }
#endif
};

// Converts bfloat16, which is the upper half of a float32. It rounds to the nearest, with ties to
// even.
struct BFloat16 : Float16Base {
  static Sum widen(Packed p) { return bit_cast<Sum>(unpack(p) << 16); }
  static Packed narrow(Sum s) {
    Words w = bit_cast<Words>(s);
    Words nearest_even = (w + 0x7fff + ((w >> 16) & 1)) >> 16;
    // Rounding could carry a NaN's payload over into an infinity.
    return pack(s == s ? nearest_even : Words{} + 0x7fc0);
  }
};

// Converts IEEE float16: with the F16C instructions under AVX2, and otherwise with bit arithmetic.
struct Float16 : Float16Base {
#ifdef GRADWIRE_AVX2
  static Sum widen(Packed p) { return bit_cast<Sum>(_mm256_cvtph_ps(bit_cast<__m128i>(p))); }
  static Packed narrow(Sum s) {
    return bit_cast<Packed>(_mm256_cvtps_ph(bit_cast<__m256>(s), _MM_FROUND_TO_NEAREST_INT));
  }
#else
  // Floats in [0.5, 1) are 2^-24 apart, as subnormal halves are. So adding or removing 0.5
  // converts those, rounding included, and works with flush-to-zero on.
  static constexpr uint32_t kOneHalf = 0x3f000000;
  static constexpr uint32_t kRebias = (127 - 15) << 23;

  static Sum widen(Packed p) {
    Words w = unpack(p), magnitude = w & 0x7fff;
    Words normal = (magnitude << 13) + kRebias;
    Words tiny = bit_cast<Words>(bit_cast<Sum>(magnitude + kOneHalf) - 0.5f);
    Words wide = magnitude < 0x0400 ? tiny : magnitude < 0x7c00 ? normal : normal + kRebias;
    return bit_cast<Sum>(wide | (w & 0x8000) << 16);
  }
  static Packed narrow(Sum s) {
    Words w = bit_cast<Words>(s), magnitude = w & 0x7fffffff;
    Words normal = (magnitude - kRebias + 0x0fff + ((magnitude >> 13) & 1)) >> 13;
    Words tiny = bit_cast<Words>(bit_cast<Sum>(magnitude) + 0.5f) - kOneHalf;
    Words huge = magnitude > 0x7f800000 ? Words{} + 0x7e00 : Words{} + 0x7c00;
    Words half = magnitude < 0x38800000 ? tiny : magnitude < 0x47800000 ? normal : huge;
    return pack(half | ((w >> 16) & 0x8000));
  }
#endif
};
