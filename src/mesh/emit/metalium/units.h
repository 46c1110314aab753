// The calls of compute kernels, on tiles that are made of 32×32 squares. Three processors run this
// same code. The first unpacks squares, the second drives the matrix unit, and the third drives the
// vector unit and packs. The last two take turns at two sets of four registers, of a square each.
#pragma once

// REDUCE_OP and REDUCE_DIM are the defaults of some templates in release 0.59.
#define REDUCE_OP PoolType::MAX
#define REDUCE_DIM ReduceDim::REDUCE_ROW

#include "release.h"
// Keep this after it.
#include "indices.h"

#define SMALTI_CALL __attribute__((noinline)) void

namespace smalti {

inline uint32_t float_bits(float value) { return __builtin_bit_cast(uint32_t, value); }

#ifdef TRISC_PACK
#define SMALTI_ROUTINE static __attribute__((noinline)) void

/// Address mode 0 stays at a vector, and mode 2 goes on by `kRows`.
template <int16_t kRows>
inline __attribute__((always_inline)) void advance_by() {
  addr_mod_t{.dest = {.incr = kRows}}.set(ADDR_MOD_2);
}

inline __attribute__((always_inline)) void load_word(uint32_t target, uint32_t bits) {
  TT_SFPLOADI(target, 0, bits >> 16);
  TT_SFPLOADI(target, 10, bits & 0xffff);
}
#else
#define SMALTI_ROUTINE static inline void
#endif

/// `a` and `b` are circular buffers, `i` and `j` squares of them, and a `target` is a register.
class Units {
 public:
  /// `token` is a circular buffer whose pages hold nothing.
  explicit Units(uint32_t token) : token_(token) {
    release::start(token);
#ifdef TRISC_PACK
    addr_mod_t{}.set(ADDR_MOD_0);
    TTI_SFPENCC(3, 0, 0, 10);  // All lanes are on.
    TTI_SFPCONFIG(0, 15, 1);
    TTI_SFPCONFIG(0, 11, 1);  // That register holds -1.
#endif
  }
  ~Units() { pack_reconfig_l1_acc(0); }

  // ---- Filling registers. Each `begin` serves the calls that follow it.

  static SMALTI_CALL begin_copy(uint32_t a) {
    read_as(a, a, false);
    release::begin_copy(a);
  }
  static SMALTI_CALL copy(uint32_t a, uint32_t i, uint32_t target) { release::copy(a, i, target); }

  static SMALTI_CALL begin_transpose(uint32_t a) {
    read_as(a, a, release::kTransposesAsItUnpacks);
    release::begin_transpose(a);
  }
  static SMALTI_CALL transpose(uint32_t a, uint32_t i, uint32_t target) {
    release::transpose(a, i, target);
  }

  /// A broadcast repeats the first row, column or element of b's square.
  template <EltwiseBinaryType kType, BroadcastType kBroadcast>
  static SMALTI_CALL begin_pairs(uint32_t a, uint32_t b) {
    read_as(a, b, true);
    release::begin_pairs<kType, kBroadcast>(a, b);
  }
  template <EltwiseBinaryType kType, BroadcastType kBroadcast>
  static SMALTI_CALL pairs(uint32_t a, uint32_t i, uint32_t b, uint32_t j, uint32_t target) {
    UNPACK((llk_unpack_AB<kBroadcast>(a, b, i, j)));
    MATH((llk_math_eltwise_binary<kType, kBroadcast, DST_ACCUM_MODE, release::kPhases<kType>,
                                  EltwiseBinaryReuseDestType::NONE>(a, b, target, true)));
  }

  /// `b` holds ones. Each call merges a square into the target's first column, or first row.
  template <ReduceDim kAxis>
  static SMALTI_CALL begin_maximum(uint32_t a, uint32_t b) {
    read_as(a, b, true);
    release::begin_maximum<kAxis>(a, b);
  }
  template <ReduceDim kAxis>
  static SMALTI_CALL maximum(uint32_t a, uint32_t i, uint32_t b, uint32_t j, uint32_t target) {
    reduce_tile<PoolType::MAX, kAxis>(a, b, i, j, target);
  }

  /// Each call adds `height` × `width` products to as many registers. The squares of a are `pitch`
  /// apart, and those of b are neighbours.
  static SMALTI_CALL begin_product(uint32_t a, uint32_t b, bool transposed, uint32_t height,
                                   uint32_t width, uint32_t pitch) {
    read_as(b, a, true);
    release::begin_product(a, b, transposed, height, width, pitch);
  }
  template <bool kTransposed, uint32_t kHeight, uint32_t kWidth>
  static SMALTI_CALL product(uint32_t a, uint32_t i, uint32_t b, uint32_t j, uint32_t target,
                             uint32_t pitch) {
    matmul_block(a, b, i, j, target, kTransposed, kWidth, kHeight, pitch);
  }

  // ---- Taking turns.

  static void acquire() { tile_regs_acquire(); }
  static SMALTI_CALL hand_over() {
    tile_regs_commit();
    // As tile_regs_wait, which would let the vector unit go ahead.
    PACK(TTI_SEMWAIT(p_stall::STALL_TDMA | p_stall::STALL_SFPU,
                     semaphore::t6_sem(semaphore::MATH_PACK), p_stall::STALL_ON_ZERO));
  }
  static SMALTI_CALL release() { tile_regs_release(); }

  /// Once the third processor has come to a `publish`, the first may pass one more `await`, and so
  /// read what was packed before.
  SMALTI_CALL publish() const {
    cb_reserve_back(token_, 1);
    cb_push_back(token_, 1);
  }
  SMALTI_CALL await() const {
    cb_wait_front(token_, 1);
    cb_pop_front(token_, 1);
  }

  // ---- Emptying registers.

  /// The routine's rows count from the target's first.
  template <typename Routine>
  static void run([[maybe_unused]] const Routine& routine, [[maybe_unused]] uint32_t target) {
#ifdef TRISC_PACK
    TT_SETC16(DEST_TARGET_REG_CFG_MATH_Offset_ADDR32, get_dest_buffer_base() + 64 * target);
    TTI_SETRWC(p_setrwc::CLR_NONE, 0, 0, 0, 0, p_setrwc::SET_D);
    routine();
    TTI_STALLWAIT(p_stall::STALL_PACK | p_stall::STALL_CFG, p_stall::WAIT_SFPU);
#endif
  }

  static SMALTI_CALL begin_pack(uint32_t a, bool adds) {
    pack_reconfig_data_format(a);
    // That would round to bfloat16 on the way to float16.
    PACK(if (pack_dst_format[a] == static_cast<uint8_t>(DataFormat::Float16))
             _llk_pack_reconfig_data_format_<true>(static_cast<uint32_t>(DataFormat::Float32),
                                                   pack_dst_format[a],
                                                   get_local_cb_interface(a).fifo_page_size));
    pack_reconfig_l1_acc(adds);
  }
  static SMALTI_CALL pack(uint32_t a, uint32_t i, uint32_t source) {
    pack_tile<true>(source, a, i);
  }

 private:
  /// Sets the formats of the matrix unit's two sources. A buffer of float32 goes straight to the
  /// registers, unless it is `narrowed` to the 19 bits that the unit takes.
  static void read_as(uint32_t first, uint32_t second, [[maybe_unused]] bool narrowed) {
    release::end_maximum();
    reconfig_data_format(first, second);
#if defined(TRISC_UNPACK) || defined(TRISC_MATH)
    [[maybe_unused]] const auto format = [&](uint32_t buffer) -> uint32_t {
      const bool is_wide = unpack_src_format[buffer] == static_cast<uint8_t>(DataFormat::Float32);
      return is_wide && narrowed ? static_cast<uint8_t>(DataFormat::Tf32)
                                 : unpack_src_format[buffer];
    };
    UNPACK((cfg_reg_rmw_tensix<THCON_SEC0_REG2_Out_data_format_RMW>(format(first))));
    UNPACK((cfg_reg_rmw_tensix<THCON_SEC1_REG2_Out_data_format_RMW>(format(second))));
#ifndef ARCH_BLACKHOLE
    // Blackhole's unit learns them from the unpacker.
    MATH(TTI_STALLWAIT(p_stall::STALL_CFG, p_stall::MATH));
    MATH((cfg_reg_rmw_tensix<ALU_FORMAT_SPEC_REG0_SrcA_RMW>(format(first))));
    MATH((cfg_reg_rmw_tensix<ALU_FORMAT_SPEC_REG1_SrcB_RMW>(format(second))));
#endif
#endif
  }

  uint32_t token_;
};

}  // namespace smalti
