#include "cpu/convert.h"

namespace sensorserve::cpu {
inline namespace SENSORSERVE_VARIANT {
namespace {

using Floats = Vec<float>;
using Words = Bits<float>;
typedef uint16_t Halves __attribute__((vector_size(kVectorBytes / 2)));
constexpr int kCount = kLanes<float>;

struct Bfloat16 {
  static Floats widen(Halves h) { return (Floats)(__builtin_convertvector(h, Words) << 16); }

  static Halves narrow(Floats x) {
    const Words bits = (Words)x, rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    return __builtin_convertvector(x == x ? rounded : Words{} + 0x7fc0, Halves);
  }
};

struct Float16 {
#if defined(__AVX512F__)
  static Floats widen(Halves h) { return _mm512_cvtph_ps((__m256i)h); }
  static Halves narrow(Floats x) { return (Halves)_mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT); }
#elif defined(__AVX2__)
  static Floats widen(Halves h) { return _mm256_cvtph_ps((__m128i)h); }
  static Halves narrow(Floats x) { return (Halves)_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT); }
#else
  static constexpr uint32_t kRebias = (127 - 15) << 23;

  static Floats widen(Halves h) {
    const Words bits = __builtin_convertvector(h, Words), size = bits & 0x7fff;
    const Words normal = (size << 13) + kRebias;
    // The last bit of 0.5 is worth 2^-24, as is that of a subnormal float16.
    const Words subnormal = (Words)((Floats)(size | (Words)broadcast(0.5f)) - 0.5f);
    const Words wide = size >= 0x7c00 ? normal + kRebias : size < 0x400 ? subnormal : normal;
    return (Floats)(wide | (bits & 0x8000) << 16);
  }

  static Halves narrow(Floats x) {
    const Words size = (Words)x & 0x7fffffff;
    const Floats magnitude = (Floats)size;
    const Words normal = (size - kRebias + 0xfff + (size >> 13 & 1)) >> 13;
    const Words subnormal = (Words)(magnitude + 0.5f) & 0x7ff;
    const Words finite = magnitude < 0x1p-14f ? subnormal : normal;
    const Words beyond = x == x ? Words{} + 0x7c00 : Words{} + 0x7e00;
    const Words sign = (Words)x >> 16 & 0x8000;
    return __builtin_convertvector((magnitude < 65520.f ? finite : beyond) | sign, Halves);
  }
#endif
};

template <typename Format>
void read_halves(const uint16_t* from, int64_t stride, int64_t count, float* to) {
  int64_t i = 0;
  for (; stride == 1 && i + kCount <= count; i += kCount) {
    Halves h;
    std::memcpy(&h, from + i, sizeof h);
    store(to + i, Format::widen(h));
  }
  for (; i < count; i += kCount) {
    const int lanes = smaller(kCount, count - i);
    Halves h{};
    for (int lane = 0; lane < lanes; ++lane) h[lane] = from[(i + lane) * stride];
    store_first(to + i, Format::widen(h), lanes);
  }
}

template <typename Format>
void write_halves(const float* from, int64_t count, uint16_t* to) {
  int64_t i = 0;
  for (; i + kCount <= count; i += kCount) {
    const Halves h = Format::narrow(load(from + i));
    std::memcpy(to + i, &h, sizeof h);
  }
  if (i < count) {
    const Halves h = Format::narrow(load_first(from + i, count - i));
    std::memcpy(to + i, &h, (count - i) * sizeof *to);
  }
}

}  // namespace

template <typename T>
void read(Input from, int64_t stride, int64_t count, T* to) {
  if constexpr (std::is_same_v<T, float>) {
    const auto* halves = static_cast<const uint16_t*>(from.data);
    if (from.dtype == DType::f16) return read_halves<Float16>(halves, stride, count, to);
    if (from.dtype == DType::bf16) return read_halves<Bfloat16>(halves, stride, count, to);
  }
  const T* values = native<T>(from);
  int64_t i = 0;
  if (stride == 1) {
    for (; i + kLanes<T> <= count; i += kLanes<T>) store(to + i, load(values + i));
  } else if (stride == 0) {
    for (; i + kLanes<T> <= count; i += kLanes<T>) store(to + i, broadcast(*values));
  }
  for (; i < count; ++i) to[i] = values[i * stride];
}

template <typename T>
void write(const T* from, int64_t count, Output to) {
  if constexpr (std::is_same_v<T, float>) {
    auto* halves = static_cast<uint16_t*>(to.data);
    if (to.dtype == DType::f16) return write_halves<Float16>(from, count, halves);
    if (to.dtype == DType::bf16) return write_halves<Bfloat16>(from, count, halves);
  } else if (to.dtype == DType::f32) {
    for (int64_t i = 0; i < count; ++i) static_cast<float*>(to.data)[i] = from[i];
    return;
  }
  std::memcpy(to.data, from, count * sizeof(T));
}

template void read(Input, int64_t, int64_t, float*);
template void read(Input, int64_t, int64_t, double*);
template void write(const float*, int64_t, Output);
template void write(const double*, int64_t, Output);

}  // namespace SENSORSERVE_VARIANT
}  // namespace sensorserve::cpu
