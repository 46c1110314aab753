// Turns a dense, row-major tensor into the pages that DRAM holds, and back.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <stdexcept>
#include <string>
#include <vector>

namespace smalti {

enum class Form { Matrix, Flat, Row, Scalar };
enum class Use { Input, Output, InputAndOutput, Workspace };
/// In a block float, sixteen elements share an exponent, and each has a sign and a magnitude.
enum class Format { Float32, BFloat16, Float16, Block8, Block4 };

constexpr size_t bits_of(Format format) {
  return format == Format::Float32  ? 32
         : format == Format::Block8 ? 8
         : format == Format::Block4 ? 4
                                    : 16;
}
constexpr size_t square_bytes(Format format) {
  return 128 * bits_of(format) + (bits_of(format) <= 8 ? 64 : 0);
}

/// The type of a file's elements. Those narrower than a byte lie bit after bit, low bits first.
struct Element {
  enum Kind { Float, Signed, Unsigned } kind;
  size_t bits;

  size_t bytes_for(size_t count) const { return (count * bits + 7) / 8; }

  /// An integer's value, or a float's bits.
  int64_t read(const std::vector<uint8_t>& dense, size_t number) const {
    uint64_t word = 0;
    std::memcpy(&word, &dense[number * bits / 8], (number * bits % 8 + bits + 7) / 8);
    word = word >> number * bits % 8 << (64 - bits);
    return kind == Signed ? static_cast<int64_t>(word) >> (64 - bits)
                          : static_cast<int64_t>(word >> (64 - bits));
  }

  /// Into bits that are zero.
  void write(std::vector<uint8_t>& dense, size_t number, int64_t value) const {
    const uint64_t word = static_cast<uint64_t>(value) << (64 - bits) >> (64 - bits)
                                                                             << number * bits % 8;
    for (size_t byte = 0; byte < (number * bits % 8 + bits + 7) / 8; ++byte)
      dense[number * bits / 8 + byte] |= static_cast<uint8_t>(word >> 8 * byte);
  }
};

struct Tensor {
  std::string name;
  Use use;
  Element element;
  Format format;
  Form form;
  std::vector<size_t> shape;
  std::vector<size_t> sides;    ///< Of a page.
  std::vector<size_t> strides;  ///< In pages.
  size_t pages;
  size_t page_bytes;

  size_t elements() const {
    size_t count = 1;
    for (const size_t size : shape) count *= size;
    return count;
  }

  std::vector<uint8_t> to_pages(const std::vector<uint8_t>& dense) const {
    if (bits_of(format) <= 8) return to_blocks(dense);
    std::vector<uint8_t> bytes(pages * page_bytes);
    const Element held{Element::Float, bits_of(format)};
    for (size_t number = 0; number < elements(); ++number) {
      int64_t word = element.read(dense, number);
      if (element.kind != Element::Float) word = float_of(word);
      // A scalar fills its page.
      for (size_t copy = 0; copy < (form == Form::Scalar ? per_page() : 1); ++copy)
        held.write(bytes, place_of(number) + copy, word);
    }
    return bytes;
  }

  std::vector<uint8_t> from_pages(const std::vector<uint8_t>& bytes) const {
    std::vector<uint8_t> dense(element.bytes_for(elements()));
    const Element held{Element::Float, bits_of(format)};
    for (size_t number = 0; number < elements(); ++number) {
      int64_t word = held.read(bytes, place_of(number));
      if (element.kind != Element::Float)
        word = std::llround(std::bit_cast<float>(static_cast<uint32_t>(word)));
      element.write(dense, number, word);
    }
    return dense;
  }

 private:
  size_t per_page() const { return bits_of(format) <= 8 ? 1024 : page_bytes * 8 / bits_of(format); }

  /// Where element `number` lies among those of all the pages. A square is four 16×16 faces.
  size_t place_of(size_t number) const {
    size_t page = 0;
    size_t within = 0;
    size_t below = 1;
    for (size_t axis = shape.size(); axis-- > 0; number /= shape[axis]) {
      page += number % shape[axis] / sides[axis] * strides[axis];
      within += number % shape[axis] % sides[axis] * below;
      below *= sides[axis];
    }
    const size_t row = within / 32;
    const size_t column = within % 32;
    const size_t face = form == Form::Row || form == Form::Scalar ? per_page() / 2 : 256;
    return page * per_page() + (row / 16 * 2 + column / 16) * face + row % 16 * 16 + column % 16;
  }

  /// The bits of the float that stands for an integer.
  uint32_t float_of(int64_t value) const {
    constexpr int64_t kLargest = 1 << 23;
    if (value > kLargest || value < (element.kind == Element::Signed ? -kLargest : 0))
      throw std::runtime_error(name + " has an integer beyond 2^23, which the kernels cannot hold");
    const auto word = std::bit_cast<uint32_t>(static_cast<float>(value));
    if (format == Format::Float32 || value == 0) return word;
    return (word >> 16 & 0x8000) | (((word & 0x7fffffff) >> 13) - (112 << 10));
  }

  /// A page has 64 exponents and then the elements. Integers are exact: they have the exponent that
  /// makes a magnitude count in ones. The upper half of an unsigned type is negative, and the least
  /// number, for which there is no magnitude, is minus zero.
  std::vector<uint8_t> to_blocks(const std::vector<uint8_t>& dense) const {
    const int bits = static_cast<int>(bits_of(format));
    const int half = 1 << (bits - 1);
    const bool is_float = element.kind == Element::Float;
    std::vector<float> values(pages * 1024);
    for (size_t number = 0; number < elements(); ++number) {
      const int64_t word = element.read(dense, number);
      values[place_of(number)] =
          is_float ? std::bit_cast<float>(static_cast<uint32_t>(word << (32 - element.bits)))
                   : static_cast<float>(word < half ? word : word - 2 * half);
    }
    std::vector<uint8_t> bytes(pages * page_bytes);
    const Element code{Element::Unsigned, bits_of(format)};
    for (size_t block = 0; block < values.size() / 16; ++block) {
      float largest = 0;
      for (size_t i = 0; i < 16; ++i) {
        if (!std::isfinite(values[16 * block + i]))
          throw std::runtime_error(
              name + " has a value that is not finite, which block floats cannot hold");
        largest = std::max(largest, std::fabs(values[16 * block + i]));
      }
      // The unpacker would wrap around below the least exponent.
      const int exponent = is_float ? std::max(std::ilogb(largest), -120) : bits - 2;
      bytes[block / 64 * page_bytes + block % 64] = static_cast<uint8_t>(exponent + 127);
      const size_t first = (block / 64 * page_bytes + 64) * 8 / code.bits + block % 64 * 16;
      for (size_t i = 0; i < 16; ++i) {
        const float value = values[16 * block + i];
        auto size =
            static_cast<int>(std::nearbyint(std::ldexp(std::fabs(value), bits - 2 - exponent)));
        if (is_float) size = std::min(size, half - 1);
        code.write(bytes, first + i, (value < 0 && size > 0 ? half : 0) + size % half);
      }
    }
    return bytes;
  }
};

}  // namespace smalti
