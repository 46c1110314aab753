// The host's side of a plan: lays tensors out in DRAM, builds the programs, and launches them.
#pragma once

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <map>
#include <stdexcept>
#include <string>
#include <vector>

#include "chip.h"
#include "pages.h"

namespace smalti {

using namespace tt::tt_metal;  // Releases differ in which of its names are also global.

/// Integers from which the kernels read indices. Every core gets a copy.
struct Table {
  std::string name;
  Element element;
  size_t elements;
};

struct Scalar {
  std::string name;
  bool is_float;
};

struct CircularBuffer {
  uint32_t squares;
  Format format;
};

struct Kernel {
  std::string name;
  size_t columns;
  size_t rows;
  uint32_t semaphores;
  std::vector<CircularBuffer> buffers;
};

struct Plan {
  tt::ARCH architecture;
  MathFidelity fidelity;
  std::vector<Tensor> tensors;
  std::vector<Table> tables;
  std::vector<Scalar> scalars;
  std::vector<Kernel> kernels;
};

class Host {
 public:
  Host(const Plan& plan, std::filesystem::path folder,
       const std::map<std::string, std::string>& values)
      : plan_(plan), folder_(std::move(folder)) {
    for (const Scalar& scalar : plan.scalars) {
      if (!values.contains(scalar.name)) throw std::runtime_error("give " + scalar.name + "=VALUE");
      uint32_t& word = scalars_.emplace_back();
      if (!scalar.is_float) word = static_cast<uint32_t>(std::stoi(values.at(scalar.name)));
      const float number = std::stof(values.at(scalar.name));
      if (scalar.is_float) std::memcpy(&word, &number, sizeof(word));
    }
    if (values.size() != plan.scalars.size()) throw std::runtime_error("there is no such scalar");
  }

  void run() {
    std::vector<std::vector<uint8_t>> contents;
    for (const Tensor& tensor : plan_.tensors) contents.push_back(load(tensor));
    for (const Table& table : plan_.tables) load(table);
    const Chip chip;
    if (chip.device().arch() != plan_.architecture)
      throw std::runtime_error("the plan is for another chip");
    std::vector<Chip::Memory> tensors;
    for (size_t i = 0; i < contents.size(); ++i)
      tensors.push_back(
          chip.upload(contents[i], plan_.tensors[i].page_bytes, metal::BufferType::DRAM));
    for (const Kernel& kernel : plan_.kernels) launch(kernel, chip, tensors);
    for (size_t i = 0; i < contents.size(); ++i) {
      const Tensor& tensor = plan_.tensors[i];
      if (tensor.use == Use::Input || tensor.use == Use::Workspace) continue;
      chip.download(tensors[i], contents[i]);
      write_file(tensor.name, tensor.from_pages(contents[i]));
    }
  }

 private:
  std::filesystem::path path_of(const std::string& name) const { return folder_ / (name + ".bin"); }

  std::vector<uint8_t> read_file(const std::string& name, size_t size) const {
    const std::filesystem::path path = path_of(name);
    std::vector<uint8_t> bytes(size);
    if (!exists(path) || file_size(path) != size ||
        !std::ifstream(path, std::ios::binary)
             .read(reinterpret_cast<char*>(bytes.data()), std::ssize(bytes))) {
      throw std::runtime_error(path.string() + " must be a file of " + std::to_string(size) +
                               " bytes");
    }
    return bytes;
  }

  void write_file(const std::string& name, const std::vector<uint8_t>& bytes) const {
    if (!std::ofstream(path_of(name), std::ios::binary)
             .write(reinterpret_cast<const char*>(bytes.data()), std::ssize(bytes))
             .flush()) {
      throw std::runtime_error(path_of(name).string() + " cannot be written");
    }
  }

  std::vector<uint8_t> load(const Tensor& tensor) const {
    if (tensor.use == Use::Workspace ||
        (tensor.use == Use::Output && !exists(path_of(tensor.name))))
      return std::vector<uint8_t>(tensor.pages * tensor.page_bytes);
    return tensor.to_pages(read_file(tensor.name, tensor.element.bytes_for(tensor.elements())));
  }

  void load(const Table& table) {
    const std::vector<uint8_t> dense =
        read_file(table.name, table.element.bytes_for(table.elements));
    for (size_t number = 0; number < table.elements; ++number) {
      const int64_t word = table.element.read(dense, number);
      if (word != tables_.emplace_back(static_cast<int32_t>(word)))
        throw std::runtime_error(table.name + " has an index that does not fit 32 bits");
    }
  }

  /// A page on every core, with the semaphores and then the tables. A program may have more
  /// semaphores than CreateSemaphore gives.
  Chip::Memory share(const Kernel& kernel, const Chip& chip) const {
    const size_t first = 16 * size_t{kernel.semaphores};
    const size_t page = (first + 4 * tables_.size()) / 64 * 64 + 64;
    std::vector<uint8_t> bytes(page *
                               chip.device().allocator()->get_num_banks(metal::BufferType::L1));
    for (size_t at = first; at < bytes.size() && !tables_.empty(); at += page)
      std::memcpy(&bytes[at], tables_.data(), 4 * tables_.size());
    return chip.upload(bytes, page, metal::BufferType::L1);
  }

  void launch(const Kernel& kernel, const Chip& chip,
              const std::vector<Chip::Memory>& tensors) const {
    const CoreCoord grid = chip.device().compute_with_storage_grid_size();
    if (grid.x < kernel.columns || grid.y < kernel.rows) {
      throw std::runtime_error("the plan needs " + std::to_string(kernel.columns) + "x" +
                               std::to_string(kernel.rows) +
                               " cores, and the chip gives programs " + std::to_string(grid.x) +
                               "x" + std::to_string(grid.y) +
                               ". Plan for a machine file with fewer core_columns or core_rows.");
    }
    const CoreRange cores({0, 0}, {kernel.columns - 1, kernel.rows - 1});
    metal::Program program = metal::CreateProgram();
    std::vector<UnpackToDestMode> modes(NUM_CIRCULAR_BUFFERS, UnpackToDestMode::Default);
    for (uint8_t index = 0; index < kernel.buffers.size(); ++index) {
      const CircularBuffer& buffer = kernel.buffers[index];
      constexpr tt::DataFormat kFormats[]{tt::DataFormat::Float32, tt::DataFormat::Float16_b,
                                          tt::DataFormat::Float16, tt::DataFormat::Bfp8_b,
                                          tt::DataFormat::Bfp4_b};
      const auto square = static_cast<uint32_t>(square_bytes(buffer.format));
      metal::CircularBufferConfig config(buffer.squares * square,
                                         {{index, kFormats[static_cast<size_t>(buffer.format)]}});
      metal::CreateCircularBuffer(program, cores, config.set_page_size(index, square));
      if (buffer.format == Format::Float32) modes[index] = UnpackToDestMode::UnpackToDestFp32;
    }
    const Chip::Memory shared = share(kernel, chip);

    const std::string source = std::string(SMALTI_KERNELS) + "/" + kernel.name;
    const metal::ComputeConfig units{
        .math_fidelity = plan_.fidelity, .fp32_dest_acc_en = true, .unpack_to_dest_mode = modes};
    const std::vector<metal::KernelHandle> handles{
        metal::CreateKernel(
            program, source + "_reader.cpp", cores,
            metal::DataMovementConfig{metal::DataMovementProcessor::RISCV_1, metal::NOC::NOC_0}),
        metal::CreateKernel(program, source + "_compute.cpp", cores, units),
        metal::CreateKernel(
            program, source + "_writer.cpp", cores,
            metal::DataMovementConfig{metal::DataMovementProcessor::RISCV_0, metal::NOC::NOC_1})};

    for (size_t role = 0; role < handles.size(); ++role) {
      std::vector<uint32_t> arguments{0, 0, static_cast<uint32_t>(shared->address())};
      for (const auto& tensor : tensors) arguments.push_back(tensor->address());
      arguments.insert(arguments.end(), scalars_.begin(), scalars_.end());
      const auto place = [&](CoreCoord core) {
        return chip.device().virtual_noc0_coordinate(
            role == 2 ? 1 : 0, chip.device().worker_core_from_logical_core(core));
      };
      for (size_t x = 0; x < kernel.columns; ++x) arguments.push_back(place({x, 0}).x);
      for (size_t y = 0; y < kernel.rows; ++y) arguments.push_back(place({0, y}).y);
      for (size_t core = 0; core < kernel.columns * kernel.rows; ++core) {
        arguments[0] = core % kernel.columns;
        arguments[1] = core / kernel.columns;
        metal::SetRuntimeArgs(program, handles[role], CoreCoord{arguments[0], arguments[1]},
                              arguments);
      }
    }
    chip.run(std::move(program));
  }

  const Plan& plan_;
  std::filesystem::path folder_;
  std::vector<uint32_t> scalars_;
  std::vector<int32_t> tables_;
};

/// The command line is a folder of tensors, and then NAME=VALUE for each scalar.
inline int run(const Plan& plan, int argc, char** argv) {
  try {
    if (argc < 2) throw std::runtime_error("give the folder that holds NAME.bin for each input");
    std::map<std::string, std::string> values;
    for (const std::string& pair : std::vector<std::string>(argv + 2, argv + argc)) {
      values[pair.substr(0, pair.find('='))] = pair.substr(pair.find('=') + 1);
    }
    Host(plan, argv[1], values).run();
    return 0;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s: %s\n", argv[0], error.what());
    return 1;
  }
}

}  // namespace smalti
