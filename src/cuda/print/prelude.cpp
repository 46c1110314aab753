#include "cuda/print/prelude.h"

#include <array>
#include <string_view>

namespace smalti::cuda {
namespace {

struct Definition {
  std::string_view name;
  std::string_view text;
  /// The entry of the table that stands for the instruction in `text`, and what does without it.
  const char* needs = nullptr;
  std::string_view otherwise;
};

/// Each may call those before it.
constexpr std::array kDefinitions{
    Definition{"floor_mod", R"(template <typename T> __device__ inline T floor_mod(T a, T b) {
  const T rest = a % b;
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
})"},
    Definition{"floor_div", R"(template <typename T> __device__ inline T floor_div(T a, T b) {
  return a / b - (a % b != 0 && (a < 0) != (b < 0));
})"},
    Definition{
        "divide_by_word",
        R"(// Rounds down. Two estimates in float64 leave the quotient at most one off, with no branch.
__device__ inline long long divide_by_word(long long a, int b, bool gives_quotient) {
  const double d = b;
  double r;
  asm("rcp.approx.ftz.f64 %0, %1;" : "=d"(r) : "d"(d));
  r = fma(fma(-d, r, 1.0), r, r);
  r = fma(fma(-d, r, 1.0), r, r);
  unsigned long long quotient = __double2ll_rd((double)a * r);
  long long rest = a - quotient * b;
  const long long more = __double2ll_rd((double)rest * r);
  rest -= more * b;
  const long long along = b < 0 ? -rest : rest;
  const int last = along < 0 ? -1 : along >= (b < 0 ? -(long long)b : b) ? 1 : 0;
  return gives_quotient ? (long long)(quotient + more + last) : rest - (long long)last * b;
})"},
    Definition{"float_mod", R"(template <typename T> __device__ inline T float_mod(T a, T b) {
  const T rest = fmod(a, b);
  return rest == 0 ? copysign(rest, b) : (rest < 0) != (b < 0) ? rest + b : rest;
})"},
    Definition{"integer_power",
               R"(template <typename T> __device__ inline T integer_power(T a, T b) {
  if (b < 0 && a != 1 && a != (T)-1) return 0;
  unsigned long long result = 1, base = a;
  for (unsigned long long rest = b; rest != 0; rest >>= 1, base *= base) {
    if (rest & 1) result *= base;
  }
  return result;
})"},
    Definition{"choose", R"(__device__ inline float choose(bool first, float a, float b) {
  asm("{ .reg .pred p; setp.ne.b32 p, %2, 0; selp.f32 %0, %0, %1, p; }" : "+f"(a) : "f"(b), "r"((int)first));
  return a;
})"},
    Definition{"load_if",
               R"(// A branch around the load would keep it from starting beside its neighbours.
template <bool IsConstant, typename T, typename U>
__device__ inline T load_if(bool wanted, const T* from, U otherwise) {
  const T start = otherwise;
  unsigned long long wide = 0;
  memcpy(&wide, &start, sizeof(T));
  unsigned word = wide;
#define LOAD_AS(form, to) \
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %1, 0; @p ld.global." form " %0, [%2]; }" : to : "r"((int)wanted), "l"(from))
#define LOAD_IF(type, to) { if constexpr (IsConstant) LOAD_AS("nc." type, to); else LOAD_AS(type, to); }
  if constexpr (sizeof(T) == 1) LOAD_IF("u8", "+r"(word));
  if constexpr (sizeof(T) == 2) LOAD_IF("u16", "+r"(word));
  if constexpr (sizeof(T) == 4) LOAD_IF("b32", "+r"(word));
  if constexpr (sizeof(T) == 8) LOAD_IF("b64", "+l"(wide));
#undef LOAD_IF
#undef LOAD_AS
  if (sizeof(T) < 8) wide = word;
  T value;
  memcpy(&value, &wide, sizeof(T));
  return value;
})"},
    Definition{"fast_exp2", R"(__device__ inline float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
})"},
    Definition{
        "fast_exp",
        R"(__device__ inline float fast_exp(float x) { return fast_exp2(x * 1.44269504f); })"},
    Definition{"fast_divide", R"(__device__ inline float fast_divide(float a, float b) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(b));
  return a * b;
})"},
    Definition{"fast_tanh", R"(__device__ inline float fast_tanh(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
})"},
    Definition{"fast_sqrt", R"(__device__ inline float fast_sqrt(float x) {
  asm("sqrt.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
})"},
    Definition{"from_float16", R"(__device__ inline float from_float16(unsigned short bits) {
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
  return x;
})"},
    Definition{"to_float16", R"(__device__ inline unsigned short to_float16(float x) {
  unsigned short bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
  return bits;
})"},
    Definition{"from_bfloat16", R"(__device__ inline float from_bfloat16(unsigned short bits) {
  return __uint_as_float((unsigned)bits << 16);
})"},
    Definition{"part_of_word",
               R"(template <typename T> __device__ inline T part_of_word(const T* parts, int i) {
  constexpr int count = 4 / sizeof(T);
  return (T)(((const unsigned*)parts)[i / count] >> i % count * (32 / count));
})"},
    Definition{"widen_paired", R"(__device__ inline float widen_paired(const void* halves, int i) {
  const unsigned pair = ((const unsigned*)halves)[i >> 1];
  return __uint_as_float(i & 1 ? pair & 0xffff0000u : pair << 16);
})"},
    Definition{"to_bfloat16", R"(__device__ inline unsigned short to_bfloat16(float x) {
  unsigned pair;
  asm("cvt.rn.bf16x2.f32 %0, 0f00000000, %1;" : "=r"(pair) : "f"(x));
  return pair;
})",
               "convert_pair.bfloat16", R"(__device__ inline unsigned short to_bfloat16(float x) {
  const unsigned bits = __float_as_uint(x);
  return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
})"},
    Definition{
        "half_math",
        R"(__device__ inline unsigned short half_math(unsigned short a, char op, unsigned short b) {
  const unsigned short one = op == '+' ? 0x3c00 : 0x3c00 | 0x8000, zero = 0x8000;
  if (op == '+' || op == '-') asm("fma.rn.f16 %0, %1, %2, %0;" : "+h"(a) : "h"(b), "h"(one));
  if (op == '*') asm("fma.rn.f16 %0, %0, %1, %2;" : "+h"(a) : "h"(b), "h"(zero));
  if (op == '<') asm("min.f16 %0, %0, %1;" : "+h"(a) : "h"(b));
  if (op == '>') asm("max.f16 %0, %0, %1;" : "+h"(a) : "h"(b));
  if (op == '|') asm("abs.f16 %0, %0;" : "+h"(a));
  if (op == '~') asm("neg.f16 %0, %0;" : "+h"(a));
  return a;
})",
        "convert_pair.float16",
        R"(__device__ inline unsigned short half_math(unsigned short a, char op, unsigned short b) {
  const float x = from_float16(a), y = from_float16(b);
  return to_float16(op == '+' ? x + y : op == '-' ? x - y : op == '*' ? x * y : op == '<' ? fminf(x, y) :
                op == '>' ? fmaxf(x, y) : op == '|' ? fabsf(x) : -x);
})"},
    Definition{
        "brain_math",
        R"(__device__ inline unsigned short brain_math(unsigned short a, char op, unsigned short b) {
  const unsigned short one = op == '+' ? 0x3f80 : 0x3f80 | 0x8000, zero = 0x8000;
  if (op == '+' || op == '-') asm("fma.rn.bf16 %0, %1, %2, %0;" : "+h"(a) : "h"(b), "h"(one));
  if (op == '*') asm("fma.rn.bf16 %0, %0, %1, %2;" : "+h"(a) : "h"(b), "h"(zero));
  if (op == '<') asm("min.bf16 %0, %0, %1;" : "+h"(a) : "h"(b));
  if (op == '>') asm("max.bf16 %0, %0, %1;" : "+h"(a) : "h"(b));
  if (op == '|') asm("abs.bf16 %0, %0;" : "+h"(a));
  if (op == '~') asm("neg.bf16 %0, %0;" : "+h"(a));
  return a;
})",
        "convert_pair.bfloat16",
        R"(__device__ inline unsigned short brain_math(unsigned short a, char op, unsigned short b) {
  const float x = from_bfloat16(a), y = from_bfloat16(b);
  return to_bfloat16(op == '+' ? x + y : op == '-' ? x - y : op == '*' ? x * y : op == '<' ? fminf(x, y) :
                op == '>' ? fmaxf(x, y) : op == '|' ? fabsf(x) : -x);
})"},
    // The conversion of one value runs on the slow special-function unit, and that of two does not.
    Definition{"round_to_float16", R"(__device__ inline float round_to_float16(float x) {
  unsigned pair;
  asm("cvt.rn.f16x2.f32 %0, 0f00000000, %1;" : "=r"(pair) : "f"(x));
  return from_float16(pair);
})",
               "convert_pair.float16", R"(__device__ inline float round_to_float16(float x) {
  return from_float16(to_float16(x));
})"},
    Definition{"round_to_bfloat16", R"(__device__ inline float round_to_bfloat16(float x) {
  unsigned pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, 0f00000000;" : "=r"(pair) : "f"(x));
  return __uint_as_float(pair);
})",
               "convert_pair.bfloat16", R"(__device__ inline float round_to_bfloat16(float x) {
  return from_bfloat16(to_bfloat16(x));
})"},
    Definition{
        "to_small_float",
        R"(// Rounds to a float of E exponent and M mantissa bits, whose largest finite code is TOP.
template <int E, int M, unsigned TOP> __device__ inline unsigned char to_small_float(float x) {
  if (x != x) return (1 << (E + M)) - 1;
  const int least = 2 - (1 << (E - 1));
  const float size = fminf(fabsf(x), __uint_as_float((128 + (1 << (E - 1))) << 23));
  const int exponent = max((int)(__float_as_uint(size) >> 23) - 127, least);
  const float steps = size * __uint_as_float((127 + M - exponent) << 23);
  const unsigned below = (exponent - least) << M;
  const unsigned code = below + (M == 0 && steps == 1.5f ? 2 - below % 2 : __float2uint_rn(steps));
  const bool stays_infinite = TOP + 2 < 1 << (E + M) && isinf(x);
  return __float_as_uint(x) >> 31 << (E + M) | min(code, TOP) + stays_infinite;
})"},
    Definition{
        "from_small_float",
        R"(template <int E, int M, unsigned TOP> __device__ inline float from_small_float(unsigned code) {
  const unsigned size = code & ((1 << (E + M)) - 1);
  const unsigned sign = code >> (E + M) << 31;
  if (size > TOP) return __uint_as_float(sign | (size == TOP + 1 ? 0x7f800000 : 0x7fffffff));
  return __uint_as_float(sign | size << (23 - M)) * __uint_as_float((255 - (1 << (E - 1))) << 23);
})"},
    Definition{"from_float8_e5m2", R"(__device__ inline float from_float8_e5m2(unsigned char bits) {
  return from_float16(bits << 8);
})"},
    Definition{"from_float8_e4m3fn",
               R"(__device__ inline float from_float8_e4m3fn(unsigned char bits) {
#if __CUDA_ARCH__ >= 890
  unsigned pair;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"((unsigned short)bits));
  return from_float16(pair);
#else
  if ((bits & 0x7f) == 0x7f) return __uint_as_float(0x7fffffff);
  return from_float16((bits & 0x80) << 8 | (bits & 0x7f) << 7) * 256.0f;
#endif
})"},
    Definition{"widen_float8",
               R"(__device__ inline float widen_float8(const unsigned char* bytes, int i) {
#if __CUDA_ARCH__ >= 890
  const unsigned short both = ((const unsigned*)bytes)[i >> 2] >> (i & 2) * 8;
  unsigned pair;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(both));
  return from_float16(pair >> (i & 1) * 16);
#else
  return from_float8_e4m3fn(bytes[i]);
#endif
})"},
    Definition{"to_float8_e5m2", R"(__device__ inline unsigned char to_float8_e5m2(float x) {
#if __CUDA_ARCH__ >= 890
  unsigned short pair;
  asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %1;" : "=h"(pair) : "f"(x));
  return pair + (bool)isinf(x);
#else
  return to_small_float<5, 2, 0x7b>(x);
#endif
})"},
    Definition{"to_float8_e4m3fn", R"(__device__ inline unsigned char to_float8_e4m3fn(float x) {
#if __CUDA_ARCH__ >= 890
  unsigned short pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %1;" : "=h"(pair) : "f"(x));
  return pair;
#else
  return to_small_float<4, 3, 0x7e>(x);
#endif
})"},
    Definition{"atomic_update",
               R"(// Replaces *cell by change(*cell), by compare-and-swap on the Word around it.
template <typename Word, typename T, typename Change>
__device__ inline T atomic_update(T* cell, Change change) {
  const unsigned skip = (unsigned long long)cell % sizeof(Word);
  Word* const word = (Word*)((char*)cell - skip);
  const Word mask = (Word)~(Word)0 >> 8 * (sizeof(Word) - sizeof(T)) << 8 * skip;
  for (Word seen = *(volatile Word*)word;;) {
    Word bits = (seen & mask) >> 8 * skip;
    T before;
    memcpy(&before, &bits, sizeof(T));
    const T after = change(before);
    memcpy(&bits, &after, sizeof(T));
    const Word found = atomicCAS(word, seen, (seen & ~mask) | bits << 8 * skip);
    if (found == seen) return before;
    seen = found;
  }
})"},
    Definition{
        "atomic_add_float16",
        R"(__device__ inline unsigned short atomic_add_float16(unsigned short* cell, unsigned short x) {
  asm volatile("atom.add.noftz.f16 %0, [%1], %0;" : "+h"(x) : "l"(cell) : "memory");
  return x;
})"},
    Definition{
        "atomic_add_bfloat16",
        R"(__device__ inline unsigned short atomic_add_bfloat16(unsigned short* cell, unsigned short x) {
  asm volatile("atom.add.noftz.bf16 %0, [%1], %0;" : "+h"(x) : "l"(cell) : "memory");
  return x;
})"},
};

}  // namespace

const char* external_prelude() {
  return R"(#include <cuda_fp16.h>
#include <cuda_bf16.h>
#include <cuda_fp8.h>
using uchar = unsigned char;
using ushort = unsigned short;
using uint = unsigned;
using int8_t = signed char;
using int16_t = short;
using int32_t = int;
using int64_t = long long;
using uint8_t = unsigned char;
using uint16_t = unsigned short;
using uint32_t = unsigned;
using uint64_t = unsigned long long;
using half_t = half;
using bfloat16_t = __nv_bfloat16;
#define __builtin_memcpy memcpy
#define TL_DEVICE __device__ __forceinline__
struct alignas(64) CUtensorMap { unsigned char bytes[128]; };
TL_DEVICE void reached_by_descriptor(const void*) {}
template <int Words> TL_DEVICE void pin_words(void* first) {
  _Pragma("unroll") for (int i = 0; i < Words; ++i) asm volatile("" : "+f"(((float*)first)[i]) :: "memory");
}
TL_DEVICE unsigned __pack_half2(half low, half high) {
  return (unsigned)__half_as_ushort(high) << 16 | __half_as_ushort(low);
}
)";
}

std::string prelude_for(const std::set<std::string>& names, const Machine& machine) {
  std::string text;
  for (auto definition = kDefinitions.rbegin(); definition != kDefinitions.rend(); ++definition) {
    const std::string name(definition->name);
    if (names.contains(name) || text.find(name) != std::string::npos) {
      const bool lacks = definition->needs != nullptr && !machine.offers(definition->needs);
      text.insert(0, std::string(lacks ? definition->otherwise : definition->text) + "\n\n");
    }
  }
  return text;
}

}  // namespace smalti::cuda
