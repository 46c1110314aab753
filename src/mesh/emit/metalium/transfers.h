// What readers and writers do: move pages of DRAM, multicast, and signal.
#pragma once

#if __has_include("api/dataflow/dataflow_api.h")
#include "api/dataflow/dataflow_api.h"
#else
#include "dataflow_api.h"  // Release 0.59.
#endif
#include "indices.h"

namespace smalti {

/// A tensor in DRAM. A page of a matrix is a 32×32 square. A page of a vector holds 32 elements in
/// two halves, which go to the first row of a square's two upper faces.
template <uint32_t kPageBytes, uint32_t kSquareBytes>
class Tensor {
 public:
  explicit Tensor(uint32_t address) : pages_{address, kPageBytes} {}

  /// What lies outside the tensor is zero.
  void read(bool inside, int32_t page, uint32_t square) const {
    if (!inside) {
      for (uint32_t done = 0; done < kSquareBytes; done += MEM_ZEROS_SIZE) {
        noc_async_read(get_noc_addr(MEM_ZEROS_BASE), square + done,
                       least<uint32_t>(MEM_ZEROS_SIZE, kSquareBytes - done));
      }
      return;
    }
    const uint64_t address = pages_.get_noc_addr(page);
    noc_async_read(address, square, kIsVector ? kHalfRow : kPageBytes);
    if (kIsVector) noc_async_read(address + kPageBytes / 2, square + kSquareBytes / 4, kHalfRow);
  }

  void write(bool inside, int32_t page, uint32_t square) const {
    if (!inside) return;
    const uint64_t address = pages_.get_noc_addr(page);
    noc_async_write(square, address, kIsVector ? kHalfRow : kPageBytes);
    if (kIsVector) noc_async_write(square + kSquareBytes / 4, address + kPageBytes / 2, kHalfRow);
  }

  /// A square's place among the rows of a tensor.
  struct Rows {
    int32_t first;
    int32_t count;        ///< No more than these are written.
    int32_t height;       ///< The tensor's.
    int32_t pitch;        ///< From a page to the one below it.
    int32_t skipped = 0;  ///< So many at the top are not written.
  };

  /// `page` is the topmost of the square's columns.
  void write_rows(bool inside, int32_t page, uint32_t square, Rows rows) const {
    const int32_t end =
        inside ? least(least<int32_t>(rows.count, 32), rows.height - rows.first) : 0;
    for (int32_t row = greatest<int32_t>(greatest(-rows.first, rows.skipped), 0), run = 0;
         row < end; row += run) {
      const int32_t to = rows.first + row;
      run = least(end - row, 16 - greatest(row % 16, to % 16));
      const uint64_t address = pages_.get_noc_addr(page + to / 32 * rows.pitch);
      for (uint32_t half = 0; half < 2; ++half)
        noc_async_write(square + offset(row, half), address + offset(to % 32, half),
                        run * kHalfRow);
    }
  }

  /// Fills a tile of `layers` × `rows` × `columns` squares from `spare`, whose layers have one more
  /// row of squares, leaving out the first `skipped` rows of each. DRAM cannot be read at any row.
  void shift(uint32_t spare, uint32_t tile, uint32_t skipped, uint32_t layers, uint32_t rows,
             uint32_t columns) const {
    const auto place = [&](uint32_t row, uint32_t half) {
      return (row / 32 * columns + half / 2) * kSquareBytes + offset(row % 32, half % 2);
    };
    for (uint32_t row = 0, run = 0; row < 32 * rows * layers; row += run) {
      const uint32_t from = row + skipped + row / (32 * rows) * 32;
      run = 16 - greatest(row % 16, from % 16);
      for (uint32_t half = 0; half < 2 * columns; ++half)
        noc_async_read(get_noc_addr(spare + place(from, half)), tile + place(row, half),
                       run * kHalfRow);
    }
  }

 private:
  /// Of the left or the right half of a row, in its square.
  static constexpr uint32_t offset(uint32_t row, uint32_t half) {
    return (row / 16 * 32 + half * 16 + row % 16) * kHalfRow;
  }

  static constexpr bool kIsVector = kPageBytes != kSquareBytes;
  static constexpr uint32_t kHalfRow = kSquareBytes / 64;

  InterleavedAddrGen<true> pages_;
};

/// The other cores. The host lists the network's coordinate of each column and then of each row,
/// from argument `first` on.
struct Cores {
  int32_t first;
  int32_t columns;

  uint32_t x(int32_t column) const { return get_arg_val<uint32_t>(first + column); }
  uint32_t y(int32_t row) const { return get_arg_val<uint32_t>(first + columns + row); }
  uint64_t at(int32_t column, int32_t row, uint32_t address) const {
    return get_noc_addr(x(column), y(row), address);
  }
  uint64_t within(int32_t left, int32_t top, int32_t right, int32_t bottom,
                  uint32_t address) const {
    return get_noc_multicast_addr(x(left), y(top), x(right), y(bottom), address);
  }
};

/// A counter that only grows, at the same address on every core.
class Semaphore {
 public:
  explicit Semaphore(uint32_t address) : address_(address) {}

  uint32_t address() const { return address_; }
  void await(uint32_t more) { noc_semaphore_wait_min(word(), count_ += more); }

  /// Adds one on the other cores of a rectangle, by sending them this core's count.
  void announce(uint64_t rectangle, uint32_t others) {
    noc_semaphore_set(word(), ++count_);
    noc_semaphore_set_multicast(address_, rectangle, others);
  }

 private:
  volatile tt_l1_ptr uint32_t* word() const {
    return reinterpret_cast<volatile tt_l1_ptr uint32_t*>(static_cast<uintptr_t>(address_));
  }

  uint32_t address_;
  uint32_t count_ = 0;
};

inline void finish() {
  noc_async_read_barrier();
  noc_async_write_barrier();
}

}  // namespace smalti
