#include "runtime/cuda_headers.h"

#include <array>

namespace smalti {
namespace {

constexpr const char* kIntegers = R"(#pragma once
using intptr_t = long long;
using uintptr_t = unsigned long long;
namespace std {
using ::int8_t, ::int16_t, ::int32_t, ::int64_t, ::intptr_t;
using ::uint8_t, ::uint16_t, ::uint32_t, ::uint64_t, ::uintptr_t;
}
#define INT32_MAX 2147483647
#define INT32_MIN (-INT32_MAX - 1)
#define UINT32_MAX 4294967295u
)";

constexpr const char* kSizes = "namespace std { using ::size_t, ::ptrdiff_t; }\n";
constexpr const char* kStrings = "namespace std { using ::memcpy, ::memset; }\n";

constexpr const char* kTypeTraits = R"(#pragma once
namespace std {
template <typename A, typename B> struct is_same { static constexpr bool value = false; };
template <typename A> struct is_same<A, A> { static constexpr bool value = true; };
template <typename A, typename B> constexpr bool is_same_v = is_same<A, B>::value;
template <bool, typename A, typename B> struct conditional { using type = A; };
template <typename A, typename B> struct conditional<false, A, B> { using type = B; };
template <bool C, typename A, typename B> using conditional_t = typename conditional<C, A, B>::type;
}
)";

/// CUTLASS's names for the 16-bit floats, which a kernel passes as CUDA's.
constexpr const char* kNumericTypes = R"(#pragma once
namespace cutlass {
template <typename Value, typename Bits> struct narrow_float : Value {
  narrow_float() = default;
  __device__ narrow_float(Value value) : Value(value) {}
  __device__ explicit narrow_float(float value) : Value(value) {}
  __device__ unsigned short raw() const { return Bits(static_cast<const Value&>(*this)).x; }
};
using half_t = narrow_float<half, __half_raw>;
using bfloat16_t = narrow_float<__nv_bfloat16, __nv_bfloat16_raw>;
}
)";

constexpr std::array kHeaders{
    CudaHeader{"cstdint", kIntegers},
    CudaHeader{"stdint.h", "#include <cstdint>\n"},
    CudaHeader{"cstddef", kSizes},
    CudaHeader{"stddef.h", ""},
    CudaHeader{"cstring", kStrings},
    CudaHeader{"string.h", ""},
    CudaHeader{"math.h", ""},
    CudaHeader{"cuda.h", ""},
    CudaHeader{"cuda_runtime.h", ""},
    CudaHeader{"type_traits", kTypeTraits},
    CudaHeader{"cutlass/numeric_types.h", kNumericTypes},
};

}  // namespace

std::span<const CudaHeader> built_in_headers() { return kHeaders; }

}  // namespace smalti
