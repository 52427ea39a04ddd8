// How each element type is widened for arithmetic and narrowed again. Part of kernels.inl.
//
// A codec has `Sum` (a vector to compute in), `Packed` (the same elements as stored),
// `widen` and `narrow`.

template <class T, size_t N>
struct VectorOf {
  typedef T type __attribute__((vector_size(sizeof(T) * N)));
};
template <class T, size_t N>
using Vector = typename VectorOf<T, N>::type;

template <class To, class From>
inline To bits(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  __builtin_memcpy(&to, &from, sizeof to);
  return to;
}

template <class Stored, class Wide = Stored>
struct Plain {
  using Element = Wide;
  using Sum = Vector<Wide, kWidth / sizeof(Wide)>;
  using Packed = Vector<Stored, kWidth / sizeof(Wide)>;
  static Sum widen(Packed p) { return __builtin_convertvector(p, Sum); }
  static Packed narrow(Sum s) { return __builtin_convertvector(s, Packed); }
};

struct SixteenBits {
  using Element = float;
  using Sum = Vector<float, kWidth / 4>;
  using Words = Vector<uint32_t, kWidth / 4>;
  using Packed = Vector<uint16_t, kWidth / 4>;
#ifdef GRADWIRE_AVX2
  static Words spread(Packed p) { return bits<Words>(_mm256_cvtepu16_epi32(bits<__m128i>(p))); }
  static Packed pack(Words w) {
    auto v = bits<__m256i>(w);
    return bits<Packed>(
        _mm_packus_epi32(_mm256_castsi256_si128(v), _mm256_extracti128_si256(v, 1)));
  }
#else
  static Words spread(Packed p) { return __builtin_convertvector(p, Words); }
  static Packed pack(Words w) { return __builtin_convertvector(w, Packed); }
#endif
};

struct Brain : SixteenBits {
  static Sum widen(Packed p) { return bits<Sum>(spread(p) << 16); }
  static Packed narrow(Sum s) {
    Words w = bits<Words>(s);
    Words nearest_even = (w + 0x7fff + ((w >> 16) & 1)) >> 16;
    // Rounding could carry a NaN's payload over into an infinity.
    return pack(s == s ? nearest_even : Words{} + 0x7fc0);
  }
};

struct Half : SixteenBits {
#ifdef GRADWIRE_AVX2
  static Sum widen(Packed p) { return bits<Sum>(_mm256_cvtph_ps(bits<__m128i>(p))); }
  static Packed narrow(Sum s) {
    return bits<Packed>(_mm256_cvtps_ph(bits<__m256>(s), _MM_FROUND_TO_NEAREST_INT));
  }
#else
  // Floats in [0.5, 1) are 2^-24 apart, as subnormal halves are. So adding or removing 0.5
  // converts those, rounding included, and works with flush-to-zero on.
  static constexpr uint32_t kOneHalf = 0x3f000000;
  static constexpr uint32_t kRebias = (127 - 15) << 23;

  static Sum widen(Packed p) {
    Words w = spread(p), size = w & 0x7fff;
    Words normal = (size << 13) + kRebias;
    Words tiny = bits<Words>(bits<Sum>(size + kOneHalf) - 0.5f);
    Words wide = size < 0x0400 ? tiny : size < 0x7c00 ? normal : normal + kRebias;
    return bits<Sum>(wide | (w & 0x8000) << 16);
  }
  static Packed narrow(Sum s) {
    Words w = bits<Words>(s), size = w & 0x7fffffff;
    Words normal = (size - kRebias + 0x0fff + ((size >> 13) & 1)) >> 13;
    Words tiny = bits<Words>(bits<Sum>(size) + 0.5f) - kOneHalf;
    Words huge = size > 0x7f800000 ? Words{} + 0x7e00 : Words{} + 0x7c00;
    Words half = size < 0x38800000 ? tiny : size < 0x47800000 ? normal : huge;
    return pack(half | ((w >> 16) & 0x8000));
  }
#endif
};
