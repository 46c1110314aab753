// What microkernels share.
namespace sm {

/// Gives the tile registers their shapes, each as rows × 256 + the bytes of a row, unless they have
/// them already.
template <int... Shapes>
SM_INLINE void configure_tiles(void* state) {
  static constexpr struct {
    u8 palette[16];
    u16 row_bytes[16];
    u8 rows[16];
  } kShapes = {{1}, {Shapes % 256 ...}, {Shapes / 256 ...}};
  const void*& present = static_cast<Lookahead*>(state)->tile_shapes;
  if (present == &kShapes) return;
  __asm__ volatile("ldtilecfg %0" ::"m"(kShapes));
  present = &kShapes;
}

/// Moves a pointer where the compiler cannot follow. It would else work out every address that
/// comes of it beforehand, and run out of registers.
template <class T>
SM_INLINE T* moved(T*& pointer, i64 elements) {
  pointer += elements;
  __asm__ volatile("" : "+r"(pointer));
  return pointer;
}

/// One element in every lane. On Zen 4, a 512-bit broadcast of a float takes a turn of the
/// arithmetic pipes, and one of an integer does not.
template <class V>
SM_INLINE V broadcast(const Element<V>* element) {
  V all;
  if constexpr (sizeof(V) == 64 && sizeof *element == 4) {
    __asm__("vpbroadcastd %1, %0" : "=v"(all) : "m"(*element));
  } else if constexpr (sizeof(V) == 64 && sizeof *element == 8) {
    __asm__("vpbroadcastq %1, %0" : "=v"(all) : "m"(*element));
  } else {
    all = splat<V>(*element);
  }
  return all;
}

#define SM_RELEASE_TILES() __asm__ volatile("tilerelease" ::)

/// What paired products must take off, for some rows of a or columns of b. It is kept until the
/// operand's tile is written again.
struct Terms {
  const f32* operand;
  alignas(64) f32 values[64];
};

/// What bytes of b that are offset add to the sums of some rows of a, over so many words of k. It
/// is kept and forgotten as Terms are.
struct Offsets {
  const void* operand;
  i64 words;
  alignas(64) i32 values[64];
};

template <int Count>
SM_INLINE void forget_terms(void* memory) {
  for (int i = 0; i < Count; ++i) static_cast<Terms*>(memory)[i].operand = nullptr;
}

template <class V>
SM_INLINE Element<V> total_of_lanes(V x) {
  if constexpr (kLanes<V> == 2) {
    return x[0] + x[1];
  } else {
    vec<Element<V>, kLanes<V> / 2> halves[2];
    __builtin_memcpy(halves, &x, sizeof x);
    return total_of_lanes(halves[0] + halves[1]);
  }
}

template <int Lanes, int Rows, int Half, int Pitch>
__attribute__((noinline)) static void find_row_terms(f32* terms, const f32* a) {
  constexpr int kWhole = Half / Lanes * Lanes;
  vec<f32, Lanes> sums[Rows] = {};
  for (int k = 0; k < kWhole; k += Lanes) {
    SM_UNROLL for (int i = 0; i < Rows; ++i) sums[i] -=
        load<Lanes>(a + i * Pitch + k) * load<Lanes>(a + i * Pitch + Half + k);
  }
  SM_UNROLL for (int i = 0; i < Rows; ++i) {
    terms[i] = total_of_lanes(sums[i]);
    for (int k = kWhole; k < Half; ++k) terms[i] -= a[i * Pitch + k] * a[i * Pitch + Half + k];
  }
}

template <int Lanes, int Columns, int Half, int Pitch>
__attribute__((noinline)) static void find_column_terms(f32* terms, const f32* b) {
  constexpr int kChains = Half % 4 == 0 ? 4 : 1;
  for (int j = 0; j < Columns; j += Lanes) {
    vec<f32, Lanes> sums[kChains] = {};
    for (int k = 0; k < Half; k += kChains) {
      SM_UNROLL for (int i = 0; i < kChains; ++i) sums[i] -=
          load<Lanes>(b + (k + i) * Pitch + j) * load<Lanes>(b + (Half + k + i) * Pitch + j);
    }
    SM_UNROLL for (int i = 1; i < kChains; ++i) sums[0] += sums[i];
    store(terms + j, sums[0]);
  }
}

SM_INLINE const f32* kept_terms(void* memory, const f32* operand, void find(f32*, const f32*)) {
  Terms& terms = *static_cast<Terms*>(memory);
  if (__builtin_expect(terms.operand != operand, 0)) find(terms.values, terms.operand = operand);
  return terms.values;
}

template <int... Sizes>
SM_INLINE const f32* row_terms(void* memory, const f32* a) {
  return kept_terms(memory, a, find_row_terms<Sizes...>);
}

template <int... Sizes>
SM_INLINE const f32* column_terms(void* memory, const f32* b) {
  return kept_terms(memory, b, find_column_terms<Sizes...>);
}

}  // namespace sm
