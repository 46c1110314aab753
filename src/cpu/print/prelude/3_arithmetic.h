// The language's arithmetic, where it differs from C++'s or must be vectorised by hand.
namespace sm {

/// `a < b ? a : b`, which GCC makes one instruction only if neither is a constant.
template <class V>
SM_INLINE V lesser(V a, V b) {
#if defined(__AVX2__) && !defined(__clang__)
  if constexpr (__is_same(Element<V>, f32) && sizeof(V) >= 16 && sizeof(V) <= SM_VECTOR_BYTES) {
    __asm__("vminps %2, %1, %0" : "=v"(a) : "v"(a), "vm"(b));
    return a;
  }
#endif
  return a < b ? a : b;
}

template <class V>
SM_INLINE V greater(V a, V b) {
#if defined(__AVX2__) && !defined(__clang__)
  if constexpr (__is_same(Element<V>, f32) && sizeof(V) >= 16 && sizeof(V) <= SM_VECTOR_BYTES) {
    __asm__("vmaxps %2, %1, %0" : "=v"(a) : "v"(a), "vm"(b));
    return a;
  }
#endif
  return a > b ? a : b;
}

template <class V>
SM_INLINE V min(V a, V b) {
  return b != b ? a : lesser(a, b);
}

template <class V>
SM_INLINE V max(V a, V b) {
  return b != b ? a : greater(a, b);
}

template <class V>
SM_INLINE V abs(V x) {
  using T = Element<V>;
  if constexpr (kIsFloat<T>) {
    using Bits = Int<sizeof(T)>;
    return as<T>(as<Bits>(x) & ~as<Bits>(T(-0.0)));
  } else {
    return x < 0 ? V(-x) : x;
  }
}

/// Never traps: dividing by zero gives zero, and the least integer over -1 wraps.
template <class V>
SM_INLINE V truncdiv(V a, V b) {
  const V one = splat<V>(1);
  if constexpr (kIsSigned<Element<V>>) {
    const auto trivial = (b == 0) | (b == -1);
    return trivial ? V(a * b) : V(a / (trivial ? one : b));
  } else {
    return b == 0 ? b : V(a / (b == 0 ? one : b));
  }
}

template <class V>
SM_INLINE V truncmod(V a, V b) {
  if constexpr (kIsFloat<Element<V>>) {
    return each([](auto x, auto y) { return __builtin_fmod(x, y); }, a, b);
  } else {
    return b == 0 ? b : V(a - truncdiv(a, b) * b);
  }
}

template <class V>
SM_INLINE V mod(V a, V b) {
  V rest = truncmod(a, b);
  if constexpr (kIsFloat<Element<V>>) rest = rest == 0 ? (b < 0 ? -V{} : V{}) : rest;
  return (rest != 0) & ((rest < 0) != (b < 0)) ? V(rest + b) : rest;
}

/// Of integers. A negative power is truncated.
template <class V>
SM_INLINE V pow(V a, V b) {
  return each(
      [](auto x, auto y) {
        u64 result = y >= 0 || x == 1 || x == decltype(x)(-1);
        for (u64 base = x, rest = y; rest != 0; rest >>= 1, base *= base) {
          if (rest & 1) result *= base;
        }
        return result;
      },
      a, b);
}

template <class V>
SM_INLINE V div(V a, V b) {
  const V rest = truncmod(a, b);
  const V quotient = truncdiv(a, b);
  return (rest != 0) & ((rest < 0) != (b < 0)) ? V(quotient - 1) : quotient;
}

template <class T>
SM_INLINE u64 bits_of(T x) {
  return u64(x) & ~u64() >> (64 - 8 * sizeof x);
}

template <class V>
SM_INLINE V popcount(V x) {
  return each([](auto a) { return __builtin_popcountll(bits_of(a)); }, x);
}

template <class V>
SM_INLINE V clz(V x) {
  return each([](auto a) { return 8 * sizeof a - (a == 0 ? 0 : 64 - __builtin_clzll(bits_of(a))); },
              x);
}

/// From a float to an integer: truncates and saturates, and NaN gives 0.
template <class T, class V>
SM_INLINE Like<T, V> saturate(V x) {
  using R = Like<T, V>;
  constexpr T kMost = ~u64() >> (64 - 8 * sizeof(T) + kIsSigned<T>);
  const auto low = mask(x <= Element<V>(T(~kMost)));
  const auto high = mask(x >= Element<V>(kMost));
  const R inside = to<T>(choose(low | high | mask(x != x), V{}, x));
  return choose(low, splat<R>(T(~kMost)), choose(high, splat<R>(kMost), inside));
}

/// a × b + c: in one rounding, where the machine has the instruction.
template <class V>
SM_INLINE V multiply_add(V a, V b, V c) {
#if defined(__FMA__) || defined(__aarch64__)
#if defined(__aarch64__)
  if constexpr (sizeof(V) == 16) {
    __asm__("fmla %0.4s, %1.4s, %2.4s" : "+w"(c) : "w"(a), "w"(b));
    return c;
  }
#else
  if constexpr (sizeof(V) == 32) return __builtin_ia32_vfmaddps256(a, b, c);
#endif
#if defined(__AVX512F__)
  if constexpr (sizeof(V) == 64) return __builtin_ia32_vfmaddps512_mask(a, b, c, u16(-1), 4);
#endif
  return each([](f32 x, f32 y, f32 z) { return __builtin_fmaf(x, y, z); }, a, b, c);
#else
  return a * b + c;
#endif
}

/// The same, in one rounding on any machine.
template <class V>
SM_INLINE V fma(V a, V b, V c) {
#if defined(__FMA__) || defined(__aarch64__)
  return multiply_add(a, b, c);
#else
  return each([](f32 x, f32 y, f32 z) { return __builtin_fmaf(x, y, z); }, a, b, c);
#endif
}

/// c0 + c1 x + c2 x² + ...
template <class V, class... Higher>
SM_INLINE V polynomial(V x, f32 lowest, Higher... higher) {
  if constexpr (sizeof...(higher) == 0) {
    return splat<V>(lowest);
  } else {
    return multiply_add(polynomial(x, higher...), x, splat<V>(lowest));
  }
}

/// Adding this to a small float rounds it to an integer. The low bits then hold that plus 126.
constexpr f32 kRounder = 0x1.8p23f + 126;

/// 2 to the power of n + f, for an integer n in [-151, 129] and f in [-0.5, 0.5].
template <class V>
SM_INLINE V power_of_two(V n_plus_rounder, V f) {
  const auto n = as<i32>(n_plus_rounder) - as<i32>(kRounder);
  if constexpr (SM_APPROXIMATE) {
    // Twice the value, so that n = 128 has a scale. Zero comes from n = -126, and inf from 129.
    const V p =
        polynomial(f, 2.f, 1.38629396f, .480444842f, .111014675f, .0193430256f, .00265294546f);
    return p * as<f32>(as<i32>(n_plus_rounder) << 23);
  } else {
    const V p = polynomial(f, 1.f, .693147203f, .240226479f, .0555033247f, .00961843736f,
                           .00133988746f, .000153533621f);
    // A product that underflows is slow on many cores, so a zero result gets a zero factor.
    const auto half = n >> 1;
    return p * as<f32>((half + 127) << 23) * (n < -150 ? V{} : as<f32>((n - half + 127) << 23));
  }
}

constexpr f32 kLog2E = 1.44269504f;
/// ln 2 in two parts, the first short enough for its product with an exponent to be exact.
constexpr f32 kLn2High = .693359375f;
constexpr f32 kLn2Low = -2.12194440e-4f;
constexpr f32 kLeastExponent = SM_APPROXIMATE ? -126 : -151;

/// Keeps a NaN.
template <class V>
SM_INLINE V clamp(V x, f32 low, f32 high) {
  return lesser(splat<V>(high), greater(splat<V>(low), x));
}

template <class V>
SM_INLINE V exp2(V x) {
#if defined(__AVX512DQ__) && SM_APPROXIMATE
  if constexpr (sizeof(V) == 64) {
    // x less its floor, and then a scaling by that floor. A subnormal result would be slow.
    V f;
    __asm__("vreduceps $9, %1, %0" : "=v"(f) : "v"(x));
    V p = polynomial(f, 1.f, .693151295f, .240164444f, .0557999127f, .00901702978f, .0018671304f);
    u16 is_normal;
    __asm__("vcmpnltps %2, %1, %0" : "=Yk"(is_normal) : "v"(x), "v"(splat<V>(kLeastExponent)));
    __asm__("vscalefps %1, %0, %0%{%2%}%{z%}" : "+v"(p) : "v"(x), "Yk"(is_normal));
    return p;
  }
#endif
  x = clamp(x, kLeastExponent, 129);
  const V rounded = x + kRounder;
  return power_of_two(rounded, x - (rounded - kRounder));
}

template <class V>
SM_INLINE V exp(V x) {
  x = clamp(x, kLeastExponent / kLog2E, 129 / kLog2E);
  const V rounded = multiply_add(x, splat<V>(kLog2E), splat<V>(kRounder));
  const V n = rounded - kRounder;
  const V rest = multiply_add(n, splat<V>(-kLn2Low), multiply_add(n, splat<V>(-kLn2High), x));
  return power_of_two(rounded, rest * kLog2E);
}

/// `size`, which is not negative, with the sign of x.
template <class V>
SM_INLINE V signed_like(V x, V size) {
  return as<f32>(as<i32>(size) | (as<i32>(x) & as<i32>(-0.f)));
}

template <class V>
SM_INLINE V expm1(V x) {
  // Taylor's series, where the difference would cancel.
  const V series = polynomial(x, 1.f / 2, 1.f / 6, 1.f / 24, 1.f / 120, 1.f / 720, 1.f / 5040,
                              1.f / 40320, 1.f / 362880, 1.f / 3628800, 1.f / 39916800);
  return signed_like(x, abs(abs(x) < 1.f ? multiply_add(series * x, x, x) : exp(x) - 1));
}

template <class V>
SM_INLINE V tanh(V x) {
  const V size = abs(x);
  const V square = x * x;
  // Taylor's series, where the other form would cancel.
  const V series = polynomial(square, -1.f / 3, 2.f / 15, -17.f / 315, 62.f / 2835,
                              -1382.f / 155925, 21844.f / 6081075, -929569.f / 638512875);
  const V result =
      size < .55f ? multiply_add(series * square, size, size) : 1 - 2 / (exp(size + size) + 1);
  return signed_like(x, result);
}

template <class V>
SM_INLINE V erf(V x) {
  const V size = lesser(splat<V>(4), abs(x));
  const V near = polynomial(size * size, .128379166f, -.376126258f, .112835851f, -.026853811f,
                            .00518832579f, -.000801017601f, 7.85379954e-5f);
  const V log2_of_rest = polynomial(size - 1, -2.66841671f, -3.80722434f, -1.21636264f,
                                    -.0598728484f, .014269557f, -.00263460719f, .000267729194f);
  return signed_like(x, size < 1 ? multiply_add(near, size, size) : 1 - exp2(log2_of_rest));
}

/// With x = m × 2ⁿ for an m near 1, gives `join(n, ln m)`.
template <class V, class Join>
SM_INLINE V logarithm(V x, Join join) {
  const auto bits = as<i32>(x < 0x1p-126f ? x * 0x1p24f : x);
  const auto n = (bits - as<i32>(.707106781f)) >> 23;
  const V f = as<f32>(bits - (n << 23)) - 1;
  const V s = f / (f + 2);
  const V series = s * s * polynomial(s * s, 2.f / 3, 2.f / 5, 2.f / 7, 2.f / 9);
  const V finite = join(to<f32>(x < 0x1p-126f ? n - 24 : n), multiply_add(s, series - f, f));
  const V special = x == 0 ? splat<V>(-__builtin_inff()) : x < 0 ? splat<V>(__builtin_nanf("")) : x;
  return (x > 0) & (x < __builtin_inff()) ? finite : special;
}

template <class V>
SM_INLINE V log(V x) {
  return logarithm(x, [](V n, V rest) { return n * kLn2High + (n * kLn2Low + rest); });
}

template <class V>
SM_INLINE V log2(V x) {
  return logarithm(x, [](V n, V rest) { return multiply_add(rest, splat<V>(kLog2E), n); });
}

}  // namespace sm
