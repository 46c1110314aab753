#include "runtime/nvrtc.h"

#include <dlfcn.h>
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cstring>
#include <filesystem>
#include <mutex>
#include <optional>
#include <tuple>

#include "arch/machine.h"
#include "ir/error.h"
#include "runtime/cuda_driver.h"
#include "runtime/cuda_headers.h"
#include "runtime/disk_cache.h"
#include "runtime/ptx_workarounds.h"
#include "runtime/system.h"

namespace smalti {
namespace {

namespace fs = std::filesystem;

struct Nvrtc {
  using Program = void*;
  /// The pair of calls that fetch one of a program's results.
  struct Output {
    int (*size)(Program, size_t*) = nullptr;
    int (*read)(Program, char*) = nullptr;
  };

  void* library = nullptr;
  fs::path file;
  int version = 0;                ///< As the driver's.
  std::vector<int> capabilities;  ///< Those that it compiles for, as 90.
  int (*get_version)(int*, int*) = nullptr;
  const char* (*describe)(int) = nullptr;
  int (*create)(Program*, const char*, const char*, int, const char* const*,
                const char* const*) = nullptr;
  int (*compile)(Program, int, const char* const*) = nullptr;
  int (*destroy)(Program*) = nullptr;
  Output cubin;
  Output ptx;
  Output log;
};

struct PackageFolders {
  std::mutex mutex;
  std::vector<std::string> folders;
};

PackageFolders& package_folders() {
  static PackageFolders instance;
  return instance;
}

/// Folders that may hold a toolkit's `lib` and `include`, the preferred first.
std::vector<fs::path> toolkit_roots() {
  std::vector<fs::path> roots;
  const auto add_from = [&](const char* variable) {
    if (const std::string value = environment(variable); !value.empty()) roots.emplace_back(value);
  };
  add_from("CUDA_HOME");
  add_from("CUDA_PATH");
  const std::scoped_lock lock(package_folders().mutex);
  for (const std::string& folder : package_folders().folders) {
    for (const char* package : {"cu13", "cuda_nvrtc", "cuda_runtime"}) {
      roots.push_back(fs::path(folder) / "nvidia" / package);
    }
  }
  add_from("CONDA_PREFIX");
  roots.insert(roots.end(), {"/usr/local/cuda", "/opt/cuda"});
  return roots;
}

std::string version_text(int version) {
  return fmt::format("{}.{}", version / 1000, version % 1000 / 10);
}

std::optional<Nvrtc> open_library(const fs::path& file) {
  void* library = dlopen(file.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) return std::nullopt;
  Nvrtc nvrtc{.library = library};
  int (*count_capabilities)(int*) = nullptr;
  int (*list_capabilities)(int*) = nullptr;
  bool complete = true;
  const auto bind = [&]<typename Pointer>(Pointer& pointer, const char* name) {
    pointer = reinterpret_cast<Pointer>(dlsym(library, name));
    complete = complete && pointer != nullptr;
  };
  bind(nvrtc.get_version, "nvrtcVersion");
  bind(nvrtc.describe, "nvrtcGetErrorString");
  bind(nvrtc.create, "nvrtcCreateProgram");
  bind(nvrtc.compile, "nvrtcCompileProgram");
  bind(nvrtc.destroy, "nvrtcDestroyProgram");
  bind(nvrtc.cubin.size, "nvrtcGetCUBINSize");
  bind(nvrtc.cubin.read, "nvrtcGetCUBIN");
  bind(nvrtc.ptx.size, "nvrtcGetPTXSize");
  bind(nvrtc.ptx.read, "nvrtcGetPTX");
  bind(nvrtc.log.size, "nvrtcGetProgramLogSize");
  bind(nvrtc.log.read, "nvrtcGetProgramLog");
  bind(count_capabilities, "nvrtcGetNumSupportedArchs");
  bind(list_capabilities, "nvrtcGetSupportedArchs");
  int count = 0;
  int major = 0;
  int minor = 0;
  Dl_info found{};
  if (!complete || nvrtc.get_version(&major, &minor) != 0 || count_capabilities(&count) != 0 ||
      dladdr(reinterpret_cast<void*>(nvrtc.get_version), &found) == 0) {
    dlclose(library);
    return std::nullopt;
  }
  nvrtc.version = 1000 * major + 10 * minor;
  nvrtc.file = found.dli_fname;
  nvrtc.capabilities.resize(count);
  list_capabilities(nvrtc.capabilities.data());
  return nvrtc;
}

/// A driver runs the machine code of any NVRTC up to its own major version.
bool suits_driver(const Nvrtc& nvrtc) {
  return cuda_driver_version() == 0 || nvrtc.version / 1000 <= cuda_driver_version() / 1000;
}

bool knows(const Nvrtc& nvrtc, const std::string& architecture) {
  return std::ranges::count(nvrtc.capabilities, compute_capability(architecture)) != 0;
}

/// The higher the better: whether it suits the driver, how many of the GPUs it knows, its version.
std::tuple<bool, int, int> rank(const Nvrtc& nvrtc) {
  int known = 0;
  for (int device = 0; device < cuda_device_count(); ++device) {
    const std::string& architecture = cuda_device_architecture(device);
    if (compute_capability(architecture) >= kOldestCapability && knows(nvrtc, architecture))
      ++known;
  }
  return {suits_driver(nvrtc), known, nvrtc.version};
}

/// Of those that rank alike, the first.
std::optional<Nvrtc> find_nvrtc() {
  std::vector<fs::path> folders;
  for (const fs::path& root : toolkit_roots()) {
    folders.insert(folders.end(), {root / "lib64", root / "lib"});
  }
  folders.emplace_back();  // The system's search path.
  std::optional<Nvrtc> best;
  for (const fs::path& folder : folders) {
    for (const int major : {13, 12}) {
      std::optional<Nvrtc> other = open_library(folder / fmt::format("libnvrtc.so.{}", major));
      if (other && (!best || rank(*other) > rank(*best))) std::swap(best, other);
      if (other) dlclose(other->library);
    }
  }
  if (!best) return best;
  // NVRTC opens this by name alone, and some builds do not look for it beside themselves.
  const std::string builtins = "libnvrtc-builtins.so." + version_text(best->version);
  dlopen((best->file.parent_path() / builtins).c_str(), RTLD_NOW | RTLD_LOCAL);
  return best;
}

const std::optional<Nvrtc>& nvrtc() {
  static const std::optional<Nvrtc> instance = find_nvrtc();
  return instance;
}

std::vector<std::string> include_options() {
  std::vector<fs::path> roots = toolkit_roots();
  // The headers that go with this NVRTC come first. CUDA 12 has them in a package of their own.
  const fs::path own = nvrtc()->file.parent_path().parent_path();
  roots.insert(roots.begin(), {own, own.parent_path() / "cuda_runtime"});
  for (const fs::path& root : roots) {
    std::error_code ignored;
    if (!fs::exists(root / "include" / "cuda_fp16.h", ignored)) continue;
    return {"-I" + (root / "include").string(), "-I" + (root / "include" / "cccl").string()};
  }
  throw Error(
      "a kernel that imports source needs CUDA's headers, which were not found. Run `pip install "
      "nvidia-cuda-runtime`, or set CUDA_HOME to a CUDA toolkit.");
}

CudaBinary build(const std::string& source, const std::vector<std::string>& options) {
  const Nvrtc& api = *nvrtc();
  Nvrtc::Program program = nullptr;
  std::vector<const char*> names;
  std::vector<const char*> texts;
  for (const auto& [name, text] : built_in_headers()) {
    names.push_back(name);
    texts.push_back(text);
  }
  if (const int result = api.create(&program, source.c_str(), "kernel.cu",
                                    static_cast<int>(names.size()), texts.data(), names.data())) {
    throw Error(fmt::format("NVRTC did not start: {}", api.describe(result)));
  }
  const auto fetch = [&](const Nvrtc::Output& output) {
    size_t size = 0;
    output.size(program, &size);
    std::string bytes(size, '\0');
    if (size > 0) output.read(program, bytes.data());
    return bytes;
  };
  std::vector<const char*> pointers;
  pointers.reserve(options.size());
  for (const std::string& option : options) pointers.push_back(option.c_str());
  const int result = api.compile(program, static_cast<int>(pointers.size()), pointers.data());
  CudaBinary binary{.log = fetch(api.log)};
  std::erase(binary.log, '\0');
  if (result == 0) binary.cubin = fetch(api.cubin);
  if (result == 0) binary.ptx = fetch(api.ptx);
  std::erase(binary.ptx, '\0');
  api.destroy(&program);
  if (result == 0) return binary;
  throw CompileError({}, fmt::format("NVRTC {} gave {}:\n{}", version_text(api.version),
                                     api.describe(result), binary.log));
}

/// Builds again from the PTX, if that has a form which ptxas gets wrong.
CudaBinary build_safely(const std::string& source, std::vector<std::string> options) {
  CudaBinary binary = build(source, options);
  std::optional<std::string> mended = without_miscompiled_forms(binary.ptx);
  if (!mended) return binary;
  // The PTX has the lines already.
  std::ranges::replace(options, "--generate-line-info", "--ptxas-options=--generate-line-info");
  binary = build(source_of_ptx(*mended), options);
  binary.ptx = std::move(*mended);
  return binary;
}

/// Each part after its length.
std::string pack(const CudaBinary& binary) {
  std::string bytes;
  for (const std::string* part : {&binary.cubin, &binary.ptx, &binary.log}) {
    const uint64_t size = part->size();
    bytes.append(reinterpret_cast<const char*>(&size), sizeof(size)).append(*part);
  }
  return bytes;
}

CudaBinary unpack(std::string_view bytes) {
  CudaBinary binary;
  for (std::string* part : {&binary.cubin, &binary.ptx, &binary.log}) {
    uint64_t size = 0;
    std::memcpy(&size, bytes.data(), sizeof(size));
    *part = bytes.substr(sizeof(size), size);
    bytes.remove_prefix(sizeof(size) + size);
  }
  return binary;
}

}  // namespace

void set_package_folders(std::vector<std::string> folders) {
  const std::scoped_lock lock(package_folders().mutex);
  package_folders().folders = std::move(folders);
}

bool has_nvrtc() { return nvrtc().has_value(); }

std::pair<std::string, std::string> describe_nvrtc() {
  if (!has_nvrtc()) return {};
  return {version_text(nvrtc()->version), nvrtc()->file};
}

bool nvrtc_serves(const std::string& architecture) {
  return has_nvrtc() && suits_driver(*nvrtc()) && knows(*nvrtc(), architecture);
}

void require_driver_for_nvrtc() {
  if (!has_nvrtc() || suits_driver(*nvrtc())) return;
  throw Error(fmt::format(
      "the NVIDIA driver is for CUDA {}, and cannot run the code of NVRTC {}, which needs driver "
      "580 or later. Update the driver, or run `pip install 'smalti[cuda12]'`.",
      version_text(cuda_driver_version()), version_text(nvrtc()->version)));
}

CudaBinary compile_cuda(const std::string& source, const std::string& architecture,
                        bool with_headers) {
  if (!has_nvrtc()) {
    throw Error(
        "compiling for a GPU needs NVRTC 12 or 13, which was not found. Run `pip install "
        "'smalti[cuda]'`, or set CUDA_HOME to a CUDA toolkit.");
  }
  if (!knows(*nvrtc(), architecture)) {
    throw Error(fmt::format(
        "NVRTC {} ({}) cannot compile for {}. Run `pip install --upgrade 'smalti[cuda]'`, or "
        "'smalti[cuda12]' for a driver before version 580.",
        version_text(nvrtc()->version), nvrtc()->file.string(), architecture));
  }
  std::vector<std::string> options{"--gpu-architecture=" + architecture, "--std=c++17",
                                   "--ptxas-options=--verbose"};
  if (with_headers) {
    for (std::string& option : include_options()) options.push_back(std::move(option));
  } else if (nvrtc()->version >= 12040) {
    options.emplace_back("--minimal");  // Skips the declarations for textures and the runtime.
  }
  if (source.find("\n#line ") != std::string::npos) options.emplace_back("--generate-line-info");
  // From 12.9 on, NVRTC has a cache of its own, and a hit there gives no report from ptxas.
  if (nvrtc()->version >= 12090) options.emplace_back("--no-cache");
  const std::string key =
      fmt::format("nvrtc {} {}\n{}", nvrtc()->version, fmt::join(options, " "), source);
  return unpack(cached(key, [&] { return pack(build_safely(source, options)); }));
}

}  // namespace smalti
