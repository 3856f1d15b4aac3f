// Number formats and the functions a rule may call, for CPU and CUDA alike.
// Nothing here branches, so that a CPU compiler can vectorise the loops that use it.

#ifdef __CUDACC__
#define INLINE __device__ __forceinline__
#else
#define INLINE static inline __attribute__((always_inline))
#endif

using i64 = long long;
using u64 = unsigned long long;
using u32 = unsigned int;
using u16 = unsigned short;

using fp32 = float;
struct bf16 { u16 bits; };
struct fp16 { u16 bits; };

#ifdef __CUDACC__
INLINE u32 bits_of(float x) { return __float_as_uint(x); }
INLINE float float_of(u32 bits) { return __uint_as_float(bits); }
INLINE float square_root(float x) { return sqrtf(x); }
INLINE double square_root(double x) { return sqrt(x); }
#else
INLINE u32 bits_of(float x) { u32 bits; __builtin_memcpy(&bits, &x, 4); return bits; }
INLINE float float_of(u32 bits) { float x; __builtin_memcpy(&x, &bits, 4); return x; }
INLINE float square_root(float x) { return __builtin_sqrtf(x); }
INLINE double square_root(double x) { return __builtin_sqrt(x); }
#endif

INLINE float absolute(float x) { return float_of(bits_of(x) & 0x7fffffff); }
INLINE float sign(float x) { return (x > 0 ? 1.0f : 0.0f) - (x < 0 ? 1.0f : 0.0f); }

// widen is exact. narrow rounds to nearest, ties to even, and keeps NaN.
INLINE float widen(fp32 x) { return x; }
INLINE void narrow(float x, fp32& out) { out = x; }

INLINE float widen(bf16 x) { return float_of(u32(x.bits) << 16); }
INLINE void narrow(float x, bf16& out) {
  const u32 bits = bits_of(x);
  out.bits = u16((x != x ? 0x7fc00000 : bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

#ifdef __CUDACC__
INLINE float widen(fp16 x) {
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
  return wide;
}
INLINE void narrow(float x, fp16& out) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(out.bits) : "f"(x)); }
#else
constexpr int REBIAS = (127 - 15) << 23;  // between the two formats' exponents
constexpr float FP16_MIN_NORMAL = 0x1p-14f;

INLINE float widen(fp16 x) {
  const int bits = x.bits, magnitude = bits & 0x7fff;
  const u32 normal = (magnitude << 13) + (magnitude >= 0x7c00 ? 2 * REBIAS : REBIAS);
  const u32 denormal = bits_of(float(magnitude) * 0x1p-24f);
  return float_of((magnitude < 0x400 ? denormal : normal) | u32(bits & 0x8000) << 16);
}
INLINE void narrow(float x, fp16& out) {
  const float size = absolute(x);
  const u32 magnitude = bits_of(size);
  const u32 normal = (magnitude - REBIAS + 0xfff + (magnitude >> 13 & 1)) >> 13;
  // Floats next to 0.5 are spaced as fp16's denormals are, so the addition does the rounding.
  const u32 denormal = bits_of(size + 0.5f) - bits_of(0.5f);
  const u32 number = size < FP16_MIN_NORMAL ? denormal : normal < 0x7c00 ? normal : 0x7c00;
  out.bits = u16((x != x ? 0x7e00 : number) | (bits_of(x) >> 16 & 0x8000));
}
#endif
