// Implements the kernels of kernels.hpp for one instruction set.
//
// The including file defines `kWidth`, the bytes in a vector, and includes this in an unnamed
// namespace, because the linker must never merge a function compiled for AVX2 with its portable
// version. For the same reason nothing here calls into std.

#include "codecs.inl"
#include "quantization.inl"

// How many bytes ahead to prefetch from memory, and from a peer's cache. The hardware prefetcher
// stops at each page, and never asks for a line in order to write it. Doing both by hand takes
// about a third off a large all-reduce.
constexpr size_t kMemoryAhead = 2048;
constexpr size_t kCacheAhead = 1024;
// The same distances for a pass that is fused with a refill. It has twice the streams, and so fills
// the core's queue of cache misses from much closer.
constexpr size_t kMemoryAheadFused = 768;
constexpr size_t kCacheAheadFused = 256;

// Returns `p + by`, computed on integers because it may lie past the end of the array.
inline const void* ahead(const char* p, size_t by) {
  return reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(p) + by);
}
// Prefetches a cache line for reading.
inline void prefetch_read(const char* p, size_t by = kMemoryAhead) {
  __builtin_prefetch(ahead(p, by), 0, 2);
}
// Prefetches a cache line for writing, which takes it from the core that last wrote it.
inline void prefetch_write(const char* p, size_t by = kCacheAhead) {
  __builtin_prefetch(ahead(p, by), 1, 3);
}

// Loads a vector from any alignment. If `bytes` is less than a vector, the rest is zero.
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

// Refills the one cache line at offset `at`.
__attribute__((always_inline)) inline void refill_line(const Refill& s, size_t at) {
  for (size_t v = at; v < at + kLine; v += kWidth) {
    if (s.result) store(s.result + v, load<Bytes>(s.channel + v));
    store(s.channel + v, load<Bytes>(s.next + v));
  }
}

// Refills everything from offset `at` on.
void refill_from(size_t at, const Refill s) {
  for (; at + kLine <= s.bytes; at += kLine) {
    prefetch_read(s.next + at);
    if (s.result) prefetch_read(s.result + at);
    prefetch_write(s.channel + at);
    refill_line(s, at);
  }
  if (at == s.bytes) return;
  if (s.result) __builtin_memcpy(s.result + at, s.channel + at, s.bytes - at);
  __builtin_memcpy(s.channel + at, s.next + at, s.bytes - at);
}

void refill(Refill s) { refill_from(0, s); }

// Combines two vectors with `op`. An average is only summed here; `reduce_at` divides it.
template <Op op, class V>
inline V apply(V a, V b) {
  // Minimum and maximum pass a NaN on: `a != a` keeps one in `a`, and one in `b` fails the
  // comparison and is chosen.
  using Words [[maybe_unused]] = Vector<uint64_t, sizeof(V) / 8>;
  if constexpr (op == Op::min) return ((a < b) | (a != a)) ? a : b;
  else if constexpr (op == Op::max) return ((a > b) | (a != a)) ? a : b;
  else if constexpr (op == Op::product) return a * b;
  // The sum on the way to an integer average wraps too, where a signed one would be undefined.
  else if constexpr (std::is_same_v<V, Vector<int64_t, sizeof(V) / 8>>)
    return bit_cast<V>(bit_cast<Words>(a) + bit_cast<Words>(b));
  else return a + b;
}

// Reduces `Vectors` vectors at offset `at` of every part. `bytes` is the length of each, which is
// less than a whole vector only at the end of the tensor.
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

// Runs a `Reduction` in three loops: over the cache lines that are fused with the refill, over the
// other whole lines, and over the tail. It then finishes the refill, if that is longer.
template <class Codec, Op op>
__attribute__((always_inline)) inline void reduce_parts(char* const* parts, int n, char* out,
                                                        uint64_t peer_cached, const Refill fused,
                                                        size_t bytes) {
  constexpr size_t step = sizeof(typename Codec::Packed);
  const size_t fused_bytes = (bytes < fused.bytes ? bytes : fused.bytes) / kLine * kLine;
  size_t at = 0;
  for (; at < fused_bytes; at += kLine) {
    for (int i = 0; i < n; ++i) {
      if (peer_cached >> (i % 64) & 1) prefetch_write(parts[i] + at, kCacheAheadFused);
      else prefetch_read(parts[i] + at, kMemoryAheadFused);
    }
    reduce_at<Codec, op, kLine / step>(parts, n, out, at, step);
    if (out) prefetch_read(out + at, kMemoryAheadFused);
    prefetch_write(fused.channel + at, kCacheAheadFused);
    prefetch_read(fused.next + at, kMemoryAheadFused);
    refill_line(fused, at);
  }
  for (; at + kLine <= bytes; at += kLine) {
    for (int i = 0; i < n; ++i) {
      if (peer_cached >> (i % 64) & 1) prefetch_write(parts[i] + at);
      else prefetch_read(parts[i] + at);
    }
    reduce_at<Codec, op, kLine / step>(parts, n, out, at, step);
  }
  for (; at < bytes; at += step)
    reduce_at<Codec, op, 1>(parts, n, out, at, bytes - at < step ? bytes - at : step);
  if (fused_bytes < fused.bytes) refill_from(fused_bytes, fused);
}

// Runs a `Reduction` with one codec and operator. Sums and averages of two parts get their own
// loop.
template <class Codec, Op op>
void reduce_with(const Reduction& r, size_t bytes) {
  if constexpr (op == Op::sum || op == Op::avg) {
    if (r.n == 2) {  // local copies stay in registers, as no store can alias them
      char* const pair[2] = {r.parts[0], r.parts[1]};
      return reduce_parts<Codec, op>(pair, 2, r.out, r.peer_cached, r.fused, bytes);
    }
  }
  reduce_parts<Codec, op>(r.parts, r.n, r.out, r.peer_cached, r.fused, bytes);
}

// Dispatches on the operator. Minimum and maximum use the codec `Ordered`, sum and product use
// `Wrapping`, and average uses `Averaging`.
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

// Chooses the codecs for integers. Signed overflow is undefined, so sums and products wrap as
// unsigned. Averages add in 64 bits.
template <class T, class Unsigned, class Wide>
void reduce_integers(Op op, const Reduction& r, size_t bytes) {
  reduce_as<Native<T>, Native<Unsigned>, Native<T, Wide>>(op, r, bytes);
}

void reduce(Type type, Op op, const Reduction& r) {
  size_t bytes = r.count * kTypeBytes[static_cast<int>(type)];
  switch (type) {
    case Type::f32: return reduce_as<Native<float>>(op, r, bytes);
    case Type::f64: return reduce_as<Native<double>>(op, r, bytes);
    case Type::f16: return reduce_as<Float16>(op, r, bytes);
    case Type::bf16: return reduce_as<BFloat16>(op, r, bytes);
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
    prefetch_read(from + at);
    prefetch_write(to + at);
    for (size_t v = 0; v < kLine; v += kWidth) store(to + at + v, load<Bytes>(from + at + v));
  }
  if (at < bytes) __builtin_memcpy(to + at, from + at, bytes - at);
}

void stream(char* to, const char* from, size_t bytes) {
  size_t at = 0;
#if defined(GRADWIRE_AVX2)
  const size_t head = -reinterpret_cast<uintptr_t>(to) % kLine;
  if (head < bytes) copy(to, from, at = head);
  for (; at + kLine <= bytes; at += kLine)
    for (size_t v = at; v < at + kLine; v += kWidth)
      _mm256_stream_si256(reinterpret_cast<__m256i*>(to + v), load<__m256i>(from + v));
  // Such stores are not ordered before the one that tells a peer of them.
  _mm_sfence();
#endif
  copy(to + at, from + at, bytes - at);
}

// Inverts `data` as `Streams` interleaved sequential streams. Several streams keep more memory
// requests in flight than one does.
template <size_t Streams, bool Prefetch>
void rewrite_with(char* data, size_t bytes) {
  size_t stride = bytes / (Streams * kLine) * kLine;
  for (size_t at = 0; at < stride; at += kLine) {
    for (size_t s = 0; s < Streams; ++s) {
      char* p = data + s * stride + at;
      if (Prefetch) prefetch_read(p);
      for (size_t v = 0; v < kLine; v += kWidth) store(p + v, ~load<Bytes>(p + v));
    }
  }
  for (size_t at = stride * Streams; at < bytes; ++at) data[at] = static_cast<char>(~data[at]);
}

void rewrite(int kernel, char* data, size_t bytes) {
  switch (kernel) {
    case 0: return rewrite_with<2, false>(data, bytes);
    case 1: return rewrite_with<1, true>(data, bytes);
    case 2: return rewrite_with<2, true>(data, bytes);
    default: return rewrite_with<4, true>(data, bytes);
  }
}

// Reads the two halves of `data` as interleaved streams, for the same reason.
uint8_t scan(const char* data, size_t bytes) {
  const size_t half = bytes / (2 * kLine) * kLine;
  Bytes seen{};
  for (size_t at = 0; at < half; at += kLine) {
    for (size_t start = at; start < 2 * half; start += half) {
      prefetch_read(data + start);
      for (size_t v = 0; v < kLine; v += kWidth) seen |= load<Bytes>(data + start + v);
    }
  }
  uint8_t all = 0;
  for (size_t v = 0; v < kWidth; ++v) all |= seen[v];
  for (size_t at = 2 * half; at < bytes; ++at) all |= static_cast<uint8_t>(data[at]);
  return all;
}
