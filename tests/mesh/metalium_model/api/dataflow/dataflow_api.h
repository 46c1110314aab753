// The data movement API. A network address is a rectangle of cores above an address in each, and
// DRAM is at (0, 0).
#pragma once

#include "machine.h"

#define tt_l1_ptr
constexpr uint32_t MEM_ZEROS_BASE = 1024;
constexpr uint32_t MEM_ZEROS_SIZE = 512;

inline uint64_t get_noc_multicast_addr(uint64_t left, uint64_t top, uint64_t right, uint64_t bottom,
                                       uint32_t address) {
  return left << 56 | top << 48 | right << 40 | bottom << 32 | address;
}
inline uint64_t get_noc_addr(uint32_t x, uint32_t y, uint32_t address) {
  return get_noc_multicast_addr(x, y, x, y, address);
}
inline uint64_t get_noc_addr(uint32_t address) {
  return get_noc_addr(model::self->arguments[0] + model::kFirstCore,
                      model::self->arguments[1] + model::kFirstCore, address);
}

template <bool kDram>
struct InterleavedAddrGen {
  uint32_t bank_base_address;
  uint32_t page_size;

  uint64_t get_noc_addr(uint32_t page) const { return bank_base_address + page * page_size; }
};

namespace model {

inline std::vector<uint8_t*> places(uint64_t target, uint32_t bytes, const Core* except = nullptr) {
  const auto address = static_cast<uint32_t>(target);
  if (target >> 32 == 0) {
    require(address + bytes <= dram.size() && address % 16 == 0, "a bad address in DRAM");
    return {dram.data() + address};
  }
  std::vector<uint8_t*> found;
  for (uint32_t x = target >> 56; x <= (target >> 40 & 255); ++x) {
    for (uint32_t y = target >> 48 & 255; y <= (target >> 32 & 255); ++y) {
      Core& core = cores.at({x - kFirstCore, y - kFirstCore});
      if (&core != except) found.push_back(local(core, address, bytes));
    }
  }
  return found;
}

inline void land(std::vector<std::function<void()>>& transfers) {
  wait_until([] { return true; });
  for (const auto& transfer : transfers) transfer();
  transfers.clear();
}

inline uint32_t& word(volatile uint32_t* address) {
  return *reinterpret_cast<uint32_t*>(local(*self->core, reinterpret_cast<uintptr_t>(address), 4));
}

}  // namespace model

inline uint32_t get_write_ptr(uint32_t buffer) {
  return model::page(buffer, model::ring(buffer).pushed, 0);
}
inline uint32_t get_read_ptr(uint32_t buffer) {
  return model::page(buffer, model::ring(buffer).popped, 0);
}

inline void noc_async_read(uint64_t source, uint32_t address, uint32_t bytes) {
  uint8_t* to = model::local(*model::self->core, address, bytes);
  model::require((source - address) % (source >> 32 == 0 ? 64 : 16) == 0, "a read is not aligned");
  const uint8_t* from = model::places(source, bytes).at(0);
  model::self->reads.emplace_back([=] { std::memcpy(to, from, bytes); });
}

inline void noc_async_write(uint32_t address, uint64_t target, uint32_t bytes) {
  const uint8_t* from = model::local(*model::self->core, address, bytes);
  uint8_t* to = model::places(target, bytes).at(0);
  model::self->writes.emplace_back([=] { std::memcpy(to, from, bytes); });
}

inline void noc_async_write_multicast(uint32_t address, uint64_t target, uint32_t bytes,
                                      uint32_t count) {
  const uint8_t* from = model::local(*model::self->core, address, bytes);
  const std::vector<uint8_t*> others = model::places(target, bytes, model::self->core);
  model::require(others.size() == count, "a multicast has the wrong number of receivers");
  for (uint8_t* to : others)
    model::self->writes.emplace_back([=] { std::memcpy(to, from, bytes); });
}

inline void noc_async_read_barrier() { model::land(model::self->reads); }
inline void noc_async_write_barrier() { model::land(model::self->writes); }
inline void noc_async_atomic_barrier() {}

// Signals arrive at once, ahead of any data that has not been waited for.

inline void noc_semaphore_set(volatile uint32_t* address, uint32_t value) {
  model::word(address) = value;
}

inline void noc_semaphore_inc(uint64_t target, uint32_t more) {
  *reinterpret_cast<uint32_t*>(model::places(target, 4).at(0)) += more;
}

inline void noc_semaphore_set_multicast(uint32_t address, uint64_t target, uint32_t count) {
  const std::vector<uint8_t*> others = model::places(target, 4, model::self->core);
  model::require(others.size() == count, "a multicast has the wrong number of receivers");
  for (uint8_t* to : others) std::memcpy(to, model::local(*model::self->core, address, 4), 4);
}

inline void noc_semaphore_wait_min(volatile uint32_t* address, uint32_t least) {
  model::wait_until([&count = model::word(address), least] { return count >= least; });
}
