#include "passes/pass.h"

#include <fmt/format.h>

#include <atomic>
#include <cstdlib>
#include <filesystem>

#include "ir/names.h"
#include "ir/printer.h"
#include "ir/verifier.h"
#include "passes/canonical.h"
#include "passes/check_parallel_loops.h"
#include "passes/register_views.h"
#include "passes/simplify.h"
#include "runtime/files.h"

namespace smalti {
namespace {

void dump(const std::filesystem::path& folder, const Function& function, const Pass& pass) {
  static std::atomic<int> written{0};
  const auto path =
      folder / fmt::format("{:04}-{}-{}.ir", written++, to_identifier(function.name), pass.name);
  try {
    Drafts drafts;
    drafts.add_generated(path, to_string(function), false);
    drafts.commit();
  } catch (const Error& error) {
    throw Error(fmt::format("SMALTI_DUMP: {}", error.what()));
  }
}

}  // namespace

Function run_passes(Function function, const std::vector<Pass>& passes) {
  const char* folder = std::getenv("SMALTI_DUMP");
  const bool verifying = std::getenv("SMALTI_VERIFY") != nullptr;
  for (const Pass& pass : passes) {
    function = pass.run(function);
    if (folder != nullptr && *folder != '\0') dump(folder, function, pass);
    if (verifying) verify(function);
  }
  return function;
}

std::vector<Pass> canonical_passes() {
  return {
      {"find_read_only_pointers", find_read_only_pointers},
      {"count_from_ends", count_from_ends},
      {"inline_register_views", inline_register_views},
      // Before anything takes a sum to be exact.
      {"wrap_integers", wrap_integers},
      {"clip_parallel_loops", clip_parallel_loops},
      {"check_program", check_program},
      // Early, so that the others see through variables to the thread index.
      {"simplify", [](const Function& function) { return simplify(function); }},
      {"localise_rescaling", localise_rescaling},
      {"spread_flags", spread_flags},
      {"find_thread_ranges", find_thread_ranges},
      {"separate_locals", separate_locals},
      {"privatise_fragments", privatise_fragments},
      {"expand_private_operations", expand_private_operations},
      {"check_collectives", check_collectives},
      {"check_parallel_loops", check_parallel_loops},
      {"check_initialisation", check_initialisation},
      {"widen_indices", widen_indices},
  };
}

}  // namespace smalti
