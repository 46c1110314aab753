// What a CPU multiplies elements of a type with.
#pragma once

#include "arch/machine.h"
#include "programs/program.h"

namespace smalti::carver {

inline bool uses_amx(const Machine& machine, v1::DataType type) {
  return (type == v1::bfloat16 && machine.has("amx_bf16")) ||
         (type == v1::int8 && machine.has("amx_int8"));
}

/// Whether the machine multiplies elements of this type as they are.
inline bool is_native(const Machine& machine, v1::DataType type) {
  const bool has_byte_dots = machine.has(machine.has("avx512") ? "avx512_vnni" : "avx_vnni");
  return type == programs::sum_type(type) || uses_amx(machine, type) ||
         (type == v1::int8 && has_byte_dots) ||
         (type == v1::bfloat16 && machine.has("fast_bf16_dot"));
}

/// Of an element as it is multiplied.
inline int64_t operand_bytes(const Machine& machine, v1::DataType type) {
  return (is_native(machine, type) ? type : programs::sum_type(type)).bytes();
}

/// Of a vector of sums, or of a row of a tile.
inline int64_t lanes_of(const Machine& machine, v1::DataType type) {
  if (uses_amx(machine, type)) return 16;
  const int64_t bytes = machine.has("avx512") ? 64 : machine.has("avx2") ? 32 : 16;
  return bytes / programs::sum_type(type).bytes();
}

}  // namespace smalti::carver
