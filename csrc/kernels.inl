// The body of a set of kernels. The including file defines kWidth, a vector's bytes, and
// includes this in an unnamed namespace: a function compiled for AVX2 must never be merged
// by the linker with its portable twin. For the same reason nothing here calls into std.

#include "codecs.inl"

// The hardware prefetcher stops at each page, and never asks for a line in order to write it.
// Doing both by hand takes about a third off a large all-reduce.
constexpr size_t kMemoryAhead = 2048;
constexpr size_t kCacheAhead = 1024;
// A pass with twice the streams fills the core's queue of misses from much closer.
constexpr size_t kMemoryClose = 768;
constexpr size_t kCacheClose = 256;

inline const void* ahead(const char* p, size_t by) {
  return reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(p) + by);
}
inline void fetch_from_memory(const char* p, size_t by = kMemoryAhead) {
  __builtin_prefetch(ahead(p, by), 0, 2);
}
inline void take_from_peer(const char* p, size_t by = kCacheAhead) {
  __builtin_prefetch(ahead(p, by), 1, 3);
}

template <class V>
inline V load(const char* p, size_t bytes = sizeof(V)) {
  V v{};
  __builtin_memcpy(&v, p, bytes);
  return v;
}
template <class V>
inline void store(char* p, V v, size_t bytes = sizeof(V)) {
  __builtin_memcpy(p, &v, bytes);
}

using Bytes = Vector<uint8_t, kWidth>;

__attribute__((always_inline)) inline void swap_line(const Swap& s, size_t at) {
  for (size_t v = at; v < at + kLine; v += kWidth) {
    if (s.result) store(s.result + v, load<Bytes>(s.lane + v));
    store(s.lane + v, load<Bytes>(s.next + v));
  }
}

void swap_from(size_t at, const Swap s) {
  for (; at + kLine <= s.bytes; at += kLine) {
    fetch_from_memory(s.next + at);
    if (s.result) fetch_from_memory(s.result + at);
    take_from_peer(s.lane + at);
    swap_line(s, at);
  }
  if (at == s.bytes) return;
  if (s.result) __builtin_memcpy(s.result + at, s.lane + at, s.bytes - at);
  __builtin_memcpy(s.lane + at, s.next + at, s.bytes - at);
}

void swap(Swap s) { swap_from(0, s); }

template <Op op, class V>
inline V apply(V a, V b) {
  // `a != a` keeps a NaN in `a`; one in `b` fails the comparison and is chosen.
  using Words [[maybe_unused]] = Vector<uint64_t, sizeof(V) / 8>;
  if constexpr (op == Op::min) return ((a < b) | (a != a)) ? a : b;
  else if constexpr (op == Op::max) return ((a > b) | (a != a)) ? a : b;
  else if constexpr (op == Op::product) return a * b;
  // The sum on the way to an integer average wraps too, where a signed one would be undefined.
  else if constexpr (std::is_same_v<V, Vector<int64_t, sizeof(V) / 8>>)
    return bits<V>(bits<Words>(a) + bits<Words>(b));
  else return a + b;
}

// Reduces `Vectors` vectors at offset `at`, of which the last may hold only `bytes`.
template <class Codec, Op op, size_t Vectors>
__attribute__((always_inline)) inline void reduce_at(char* const* parts, int n, char* out,
                                                     size_t at, size_t bytes) {
  using Packed = typename Codec::Packed;
  constexpr size_t step = sizeof(Packed);
  typename Codec::Sum sum[Vectors];
  Packed result[Vectors];
  for (size_t v = 0; v < Vectors; ++v)
    sum[v] = Codec::widen(load<Packed>(parts[0] + at + v * step, bytes));
  for (int i = 1; i < n; ++i)
    for (size_t v = 0; v < Vectors; ++v)
      sum[v] = apply<op>(sum[v], Codec::widen(load<Packed>(parts[i] + at + v * step, bytes)));
  for (size_t v = 0; v < Vectors; ++v) {
    if constexpr (op == Op::avg) sum[v] /= static_cast<typename Codec::Element>(n);
    result[v] = Codec::narrow(sum[v]);
  }
  if (out) {
    for (size_t v = 0; v < Vectors; ++v) store(out + at + v * step, result[v], bytes);
  } else {
    for (int i = 0; i < n; ++i)
      for (size_t v = 0; v < Vectors; ++v) store(parts[i] + at + v * step, result[v], bytes);
  }
}

template <class Codec, Op op>
__attribute__((always_inline)) inline void reduce_parts(char* const* parts, int n, char* out,
                                                        uint64_t hot, const Swap beside,
                                                        size_t bytes) {
  constexpr size_t step = sizeof(typename Codec::Packed);
  const size_t shared = (bytes < beside.bytes ? bytes : beside.bytes) / kLine * kLine;
  size_t at = 0;
  for (; at < shared; at += kLine) {
    for (int i = 0; i < n; ++i) {
      if (hot >> (i % 64) & 1) take_from_peer(parts[i] + at, kCacheClose);
      else fetch_from_memory(parts[i] + at, kMemoryClose);
    }
    reduce_at<Codec, op, kLine / step>(parts, n, out, at, step);
    if (out) fetch_from_memory(out + at, kMemoryClose);
    take_from_peer(beside.lane + at, kCacheClose);
    fetch_from_memory(beside.next + at, kMemoryClose);
    swap_line(beside, at);
  }
  for (; at + kLine <= bytes; at += kLine) {
    for (int i = 0; i < n; ++i) {
      if (hot >> (i % 64) & 1) take_from_peer(parts[i] + at);
      else fetch_from_memory(parts[i] + at);
    }
    reduce_at<Codec, op, kLine / step>(parts, n, out, at, step);
  }
  for (; at < bytes; at += step)
    reduce_at<Codec, op, 1>(parts, n, out, at, bytes - at < step ? bytes - at : step);
  if (shared < beside.bytes) swap_from(shared, beside);
}

template <class Codec, Op op>
void reduce_with(const Reduction& r, size_t bytes) {
  if constexpr (op == Op::sum || op == Op::avg) {
    if (r.n == 2) {  // local copies stay in registers, as no store can alias them
      char* const pair[2] = {r.parts[0], r.parts[1]};
      return reduce_parts<Codec, op>(pair, 2, r.out, r.hot, r.beside, bytes);
    }
  }
  reduce_parts<Codec, op>(r.parts, r.n, r.out, r.hot, r.beside, bytes);
}

template <class Ordered, class Wrapping = Ordered, class Averaging = Ordered>
void reduce_as(Op op, const Reduction& r, size_t bytes) {
  switch (op) {
    case Op::sum: return reduce_with<Wrapping, Op::sum>(r, bytes);
    case Op::avg: return reduce_with<Averaging, Op::avg>(r, bytes);
    case Op::min: return reduce_with<Ordered, Op::min>(r, bytes);
    case Op::max: return reduce_with<Ordered, Op::max>(r, bytes);
    case Op::product: return reduce_with<Wrapping, Op::product>(r, bytes);
  }
}

// Signed overflow is undefined, so sums and products wrap as unsigned. Averages add in 64 bits.
template <class T, class Unsigned, class Wide>
void reduce_integers(Op op, const Reduction& r, size_t bytes) {
  reduce_as<Plain<T>, Plain<Unsigned>, Plain<T, Wide>>(op, r, bytes);
}

void reduce(Type type, Op op, const Reduction& r) {
  size_t bytes = r.count * kTypeBytes[static_cast<int>(type)];
  switch (type) {
    case Type::f32: return reduce_as<Plain<float>>(op, r, bytes);
    case Type::f64: return reduce_as<Plain<double>>(op, r, bytes);
    case Type::f16: return reduce_as<Half>(op, r, bytes);
    case Type::bf16: return reduce_as<Brain>(op, r, bytes);
    case Type::i8: return reduce_integers<int8_t, uint8_t, int64_t>(op, r, bytes);
    case Type::i16: return reduce_integers<int16_t, uint16_t, int64_t>(op, r, bytes);
    case Type::i32: return reduce_integers<int32_t, uint32_t, int64_t>(op, r, bytes);
    case Type::i64: return reduce_integers<int64_t, uint64_t, int64_t>(op, r, bytes);
    case Type::u8: return reduce_integers<uint8_t, uint8_t, uint64_t>(op, r, bytes);
    case Type::u16: return reduce_integers<uint16_t, uint16_t, uint64_t>(op, r, bytes);
    case Type::u32: return reduce_integers<uint32_t, uint32_t, uint64_t>(op, r, bytes);
    case Type::u64: return reduce_integers<uint64_t, uint64_t, uint64_t>(op, r, bytes);
  }
}

void copy(char* to, const char* from, size_t bytes) {
  size_t at = 0;
  for (; at + kLine <= bytes; at += kLine) {
    fetch_from_memory(from + at);
    take_from_peer(to + at);
    for (size_t v = 0; v < kLine; v += kWidth) store(to + at + v, load<Bytes>(from + at + v));
  }
  if (at < bytes) __builtin_memcpy(to + at, from + at, bytes - at);
}

// Several streams at once keep more requests in flight than one does.
template <size_t Streams, bool Prefetch>
void rewrite_with(char* data, size_t bytes) {
  size_t each = bytes / (Streams * kLine) * kLine;
  for (size_t at = 0; at < each; at += kLine) {
    for (size_t s = 0; s < Streams; ++s) {
      char* p = data + s * each + at;
      if (Prefetch) fetch_from_memory(p);
      for (size_t v = 0; v < kLine; v += kWidth) store(p + v, ~load<Bytes>(p + v));
    }
  }
  for (size_t at = each * Streams; at < bytes; ++at) data[at] = static_cast<char>(~data[at]);
}

void rewrite(int kernel, char* data, size_t bytes) {
  switch (kernel) {
    case 0: return rewrite_with<2, false>(data, bytes);
    case 1: return rewrite_with<1, true>(data, bytes);
    case 2: return rewrite_with<2, true>(data, bytes);
    default: return rewrite_with<4, true>(data, bytes);
  }
}

uint8_t scan(const char* data, size_t bytes) {
  const size_t half = bytes / (2 * kLine) * kLine;
  Bytes seen{};
  for (size_t at = 0; at < half; at += kLine) {
    for (size_t start = at; start < 2 * half; start += half) {
      fetch_from_memory(data + start);
      for (size_t v = 0; v < kLine; v += kWidth) seen |= load<Bytes>(data + start + v);
    }
  }
  uint8_t all = 0;
  for (size_t v = 0; v < kWidth; ++v) all |= seen[v];
  for (size_t at = 2 * half; at < bytes; ++at) all |= static_cast<uint8_t>(data[at]);
  return all;
}
