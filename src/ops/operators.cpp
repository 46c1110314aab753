#include "ops/operators.h"

namespace smalti::ops {

Operators::Operators(Target target, bool fast_math, bool mix, Compiler compiler)
    : target_(std::move(target)),
      options_{.fast_math = fast_math, .approximate_functions = true, .mix = mix},
      compiler_(std::move(compiler)),
      machine_(target_.backend == Backend::Reference ? host_machine() : target_.machine),
      tiles_(machine_, fast_math) {}

size_t Operators::kernel_count() const {
  const std::lock_guard lock(mutex_);
  return kernels_.size();
}

std::vector<std::string> Operators::sources() const {
  const std::lock_guard lock(mutex_);
  std::vector<std::string> texts;
  for (const auto& [key, compiled] : kernels_) texts.push_back(compiled.executable->source());
  return texts;
}

bool Operators::inspects(const Context& context, const TensorView& indices) const {
  // Reading a GPU's would wait for it, and those of a call that is only listed are examples.
  if (indices.device.kind != DeviceKind::Cpu || compiler_) return false;
  if (context.recording != nullptr) context.recording->abandon();
  return true;
}

const CompiledFunction& Operators::kernel(const Key& key, const std::function<Function()>& make) {
  {
    const std::lock_guard lock(mutex_);
    if (const auto found = kernels_.find(key); found != kernels_.end()) return found->second;
  }
  // Without the lock, so that a compile holds up no other call.
  CompiledFunction compiled =
      compiler_ ? compiler_(make(), options_) : compile(make(), target_, options_);
  const std::lock_guard lock(mutex_);
  return kernels_.try_emplace(key, std::move(compiled)).first->second;
}

}  // namespace smalti::ops
