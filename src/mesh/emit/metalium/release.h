// All that compute kernels must do differently for the present TT-Metalium and for release 0.59.
#pragma once

#if __has_include("api/compute/compute_kernel_hw_startup.h")

#include "api/compute/compute_kernel_hw_startup.h"
#include "api/compute/eltwise_binary.h"
#include "api/compute/matmul.h"
#include "api/compute/reduce.h"
#include "api/compute/tile_move_copy.h"
#include "api/compute/transpose.h"

namespace smalti::release {

/// Whether float32 is transposed on its way through the matrix unit, rather than in the registers.
inline constexpr bool kTransposesAsItUnpacks = false;

inline void start(uint32_t buffer) { compute_kernel_hw_startup(buffer, buffer, buffer); }
inline void begin_copy(uint32_t buffer) { copy_init(buffer); }
inline void copy(uint32_t buffer, uint32_t square, uint32_t target) {
  copy_tile(buffer, square, target);
}
inline void begin_transpose(uint32_t buffer) { transpose_init(buffer); }
inline void transpose(uint32_t buffer, uint32_t square, uint32_t target) {
  transpose_tile(buffer, square, target);
}

inline void begin_product(uint32_t a, uint32_t b, bool transposed, uint32_t height, uint32_t width,
                          uint32_t pitch) {
  matmul_block_init(a, b, transposed, width, height, pitch);
}

template <EltwiseBinaryType kType>
inline constexpr MathFidelity kPhases =
    kType == EltwiseBinaryType::ELWMUL ? MathFidelity::HiFi4 : MathFidelity::LoFi;

template <EltwiseBinaryType kType, BroadcastType kBroadcast>
void begin_pairs([[maybe_unused]] uint32_t a, [[maybe_unused]] uint32_t b) {
  MATH((llk_math_eltwise_binary_init<kType, kBroadcast, kPhases<kType>>(a, b, false)));
  UNPACK((llk_unpack_AB_init<kBroadcast>(a, b, Transpose::None)));
}

template <ReduceDim kAxis>
void begin_maximum(uint32_t a, uint32_t ones) {
  reduce_init<PoolType::MAX, kAxis>(a, ones, ones);
  PACK((llk_pack_reduce_mask_clear()));
}

inline void end_maximum() { MATH((llk_math_reduce_uninit())); }

}  // namespace smalti::release

#else

#include "compute_kernel_api/eltwise_binary.h"
#include "compute_kernel_api/matmul.h"
#include "compute_kernel_api/reduce.h"
#include "compute_kernel_api/tile_move_copy.h"
#include "compute_kernel_api/transpose_wh.h"

void kernel_main();

namespace NAMESPACE {
void MAIN { kernel_main(); }
}  // namespace NAMESPACE

namespace smalti::release {

inline constexpr bool kTransposesAsItUnpacks = true;

inline void start(uint32_t buffer) { mm_init(buffer, buffer, buffer); }

/// As copy_tile_to_dst_init_short, which also sets a debugging flag for float32 that later releases
/// leave alone and Tenstorrent's simulator refuses.
inline void begin_copy([[maybe_unused]] uint32_t buffer) {
  UNPACK((llk_unpack_A_init(0, 0, buffer)));
  UNPACK((
      _llk_unpack_A_mop_config_<BroadcastType::NONE, false, EltwiseBinaryReuseDestType::NONE, true>(
          false, 4, unpack_src_format[buffer], unpack_dst_format[buffer])));
  MATH((llk_math_eltwise_unary_datacopy_init<A2D, DST_ACCUM_MODE, BroadcastType::NONE>(false, false,
                                                                                       buffer)));
}

/// As copy_tile. On Blackhole, the rows that float32 is unpacked to must then be marked as not
/// zero, and this release counts them as rows of 16 bits.
inline void copy(uint32_t buffer, uint32_t square, uint32_t target) {
#if defined(ARCH_BLACKHOLE) && defined(TRISC_MATH)
  if (is_32bit_input(unpack_src_format[buffer], unpack_dst_format[buffer])) {
    math_unpack_to_dest_math_ready();
    math::set_dst_write_addr<DstTileLayout::Default, DstTileShape::Tile32x32, true>(target);
    math::math_unpack_to_dest_tile_ready();
    const uint32_t first = get_dest_buffer_base() / 32 + 4 * target;
    for (uint32_t face = first; face < first + 4; ++face)
      TT_ZEROACC(p_zeroacc::CLR_16, 1, 1, ADDR_MOD_3, face);
    return;
  }
#endif
  copy_tile(buffer, square, target);
}

inline void begin_transpose(uint32_t buffer) { transpose_wh_init_short(buffer); }
inline void transpose(uint32_t buffer, uint32_t square, uint32_t target) {
  transpose_wh_tile(buffer, square, target);
}

inline void begin_product(uint32_t a, uint32_t b, bool transposed, uint32_t height, uint32_t width,
                          uint32_t pitch) {
  mm_block_init_short(a, b, transposed, width, height, pitch);
}

template <EltwiseBinaryType kType>
inline constexpr int kPhases = kType == EltwiseBinaryType::ELWMUL ? 4 : 0;

template <EltwiseBinaryType kType, BroadcastType kBroadcast>
void begin_pairs([[maybe_unused]] uint32_t a, [[maybe_unused]] uint32_t b) {
  MATH((llk_math_eltwise_binary_init<kType, kBroadcast, kPhases<kType>>(0, false)));
  UNPACK((llk_unpack_AB_init<kBroadcast>(a, b)));
}

template <ReduceDim kAxis>
void begin_maximum([[maybe_unused]] uint32_t a, [[maybe_unused]] uint32_t ones) {
  UNPACK((llk_unpack_AB_reduce_init<kAxis>(a, ones)));
  MATH((llk_math_reduce_init<PoolType::MAX, kAxis, MATH_FIDELITY>()));
}

inline void end_maximum() {}

}  // namespace smalti::release

#endif
