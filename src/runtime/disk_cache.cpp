#include "runtime/disk_cache.h"

#include <link.h>
#include <unistd.h>

#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <optional>
#include <span>
#include <sstream>

#include "runtime/sha256.h"

namespace smalti {
namespace {

using Segment = ElfW(Phdr);

std::string_view bytes_of(const dl_phdr_info& object, const Segment& segment) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr): the loader gives addresses as integers.
  return {reinterpret_cast<const char*>(object.dlpi_addr + segment.p_vaddr), segment.p_filesz};
}

/// The hash that the linker took of the object, if it is among these notes.
std::string_view linker_hash(std::string_view notes, size_t alignment) {
  const auto padded = [&](size_t size) { return (size + alignment - 1) / alignment * alignment; };
  ElfW(Nhdr) note;
  while (notes.size() >= sizeof note) {
    std::memcpy(&note, notes.data(), sizeof note);
    const size_t start = padded(sizeof note + note.n_namesz);
    const size_t end = padded(start + note.n_descsz);
    if (end > notes.size()) break;
    if (note.n_type == NT_GNU_BUILD_ID) return notes.substr(start, note.n_descsz);
    notes.remove_prefix(end);
  }
  return {};
}

/// If `object` holds this code, sets `*identity` to its build id, or else to all its constant
/// bytes.
int identify(dl_phdr_info* object, size_t /*size*/, void* identity) {
  const std::span segments(object->dlpi_phdr, object->dlpi_phnum);
  const auto here = reinterpret_cast<uintptr_t>(&identify) - object->dlpi_addr;
  bool ours = false;
  for (const Segment& segment : segments) {
    ours = ours || (segment.p_type == PT_LOAD && here - segment.p_vaddr < segment.p_memsz);
  }
  if (!ours) return 0;
  std::string& text = *static_cast<std::string*>(identity);
  for (const Segment& segment : segments) {
    if (segment.p_type != PT_NOTE) continue;
    text += linker_hash(bytes_of(*object, segment), segment.p_align == 8 ? 8 : 4);
  }
  if (!text.empty()) return 1;
  for (const Segment& segment : segments) {
    if (segment.p_type == PT_LOAD && (segment.p_flags & (PF_R | PF_W)) == PF_R) {
      text += bytes_of(*object, segment);
    }
  }
  return 1;
}

/// An entry is this checksum, then the bytes. It covers the name, so a misplaced entry fails too.
std::string checksum(const std::filesystem::path& entry, std::string_view bytes) {
  return sha256(entry.filename().string() + sha256(bytes));
}

std::optional<std::string> read_entry(const std::filesystem::path& entry) {
  constexpr size_t kChecksumBytes = 64;
  std::ostringstream stream;
  stream << std::ifstream(entry, std::ios::binary).rdbuf();
  const std::string stored = stream.str();
  if (stored.size() < kChecksumBytes) return std::nullopt;
  std::string bytes = stored.substr(kChecksumBytes);
  if (!stored.starts_with(checksum(entry, bytes))) return std::nullopt;
  return bytes;
}

/// Writes under a name of its own and then renames, so that no reader sees half an entry.
void write_entry(const std::filesystem::path& entry, std::string_view bytes) {
  std::error_code ignored;
  std::filesystem::create_directories(entry.parent_path(), ignored);
  std::string draft = entry.string() + ".XXXXXX";
  const int descriptor = mkstemp(draft.data());
  if (descriptor < 0) return;
  close(descriptor);
  std::ofstream file(draft, std::ios::binary);
  file << checksum(entry, bytes) << bytes;
  file.close();
  if (!file || std::rename(draft.c_str(), entry.c_str()) != 0) unlink(draft.c_str());
}

std::string environment(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

}  // namespace

const std::string& build_identity() {
  static const std::string identity = [] {
    std::string text;
    dl_iterate_phdr(identify, &text);
    return sha256(text);
  }();
  return identity;
}

std::string cache_folder() {
  if (std::string chosen = environment("SMALTI_CACHE_DIR"); !chosen.empty()) return chosen;
  if (const std::string base = environment("XDG_CACHE_HOME"); !base.empty())
    return base + "/smalti";
  const std::string home = environment("HOME");
  return home.empty() ? "" : home + "/.cache/smalti";
}

std::string cached(std::string_view key, const std::function<std::string()>& build) {
  const std::filesystem::path folder = cache_folder();
  if (folder.empty()) return build();
  const std::filesystem::path entry = folder / sha256(build_identity() + sha256(key));
  if (std::optional<std::string> stored = read_entry(entry)) return std::move(*stored);
  std::string bytes = build();
  write_entry(entry, bytes);
  return bytes;
}

}  // namespace smalti
