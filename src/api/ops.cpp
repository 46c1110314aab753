#include "smalti/ops.h"

#include <list>
#include <map>
#include <memory>
#include <mutex>

#include "api/boundary.h"
#include "ops/operators.h"
#include "runtime/system.h"

namespace smalti::v1::ops {
namespace {

using smalti::ops::Context;
using smalti::ops::Operators;

/// Never destroyed, so that a static object's destructor may call an operator.
Operators& operators_on(Device device) {
  if (device.is_gpu && gpus_differ() && environment("SMALTI_TARGET").empty()) {
    static auto& mutex = *new std::mutex;
    static auto& by_ordinal = *new std::map<int, std::unique_ptr<Operators>>;
    const std::scoped_lock lock(mutex);
    std::unique_ptr<Operators>& found = by_ordinal[device.ordinal];
    if (!found) found = std::make_unique<Operators>(Target::on(inner_device(device)));
    return *found;
  }
  if (device.is_gpu) {
    static auto& on_gpu = *new Operators(Target::parse("cuda"));
    return on_gpu;
  }
  static auto& on_cpu = *new Operators(Target::parse("cpu"));
  return on_cpu;
}

/// An operator allocates its `count` results last.
template <typename Call>
std::vector<Tensor> results_of(const Tensor& first, int count, const Call& call) {
  std::vector<Tensor> allocated;
  const auto allocate = [&](const Shape& shape, smalti::DataType type) {
    return view_of(allocated.emplace_back(Tensor::empty(shape, outer_type(type), first.device())));
  };
  in_public([&] { call(operators_on(first.device()), Context{allocate, current_stream()}); });
  return {allocated.end() - count, allocated.end()};
}

template <typename Call>
Tensor result_of(const Tensor& first, const Call& call) {
  return results_of(first, 1, call)[0];
}

/// Options as the operators take them. They are good for as long as this object lives.
class Converter {
 public:
  smalti::ops::ProductOptions operator()(const ProductOptions& options) {
    return {
        .result = options.out_dtype ? std::optional(inner_type(*options.out_dtype)) : std::nullopt,
        .a_scale = kept(options.a_scale),
        .b_scale = kept(options.b_scale)};
  }
  smalti::ops::AttentionOptions operator()(const AttentionOptions& options) {
    return {options.causal, options.scale, options.window, options.softcap, kept(options.sinks)};
  }

 private:
  const TensorView* kept(const std::optional<Tensor>& tensor) {
    return tensor ? &views_.emplace_back(view_of(*tensor)) : nullptr;
  }

  std::list<TensorView> views_;
};

}  // namespace

Tensor matmul(const Tensor& a, const Tensor& b, const ProductOptions& options) {
  return result_of(a, [&](Operators& operators, const Context& context) {
    operators.matmul(context, view_of(a), view_of(b), Converter()(options));
  });
}

Tensor grouped_matmul(const Tensor& x, const Tensor& w, const Tensor& counts,
                      const ProductOptions& options) {
  return result_of(x, [&](Operators& operators, const Context& context) {
    operators.grouped_matmul(context, view_of(x), view_of(w), view_of(counts),
                             Converter()(options));
  });
}

Tensor attention(const Tensor& q, const Tensor& k, const Tensor& v, bool causal) {
  return attention(q, k, v, AttentionOptions{.causal = causal});
}

Tensor attention(const Tensor& q, const Tensor& k, const Tensor& v,
                 const AttentionOptions& options) {
  return result_of(q, [&](Operators& operators, const Context& context) {
    operators.attention(context, view_of(q), view_of(k), view_of(v), Converter()(options));
  });
}

std::pair<Tensor, Tensor> attention_with_lse(const Tensor& q, const Tensor& k, const Tensor& v,
                                             const AttentionOptions& options) {
  const auto found = results_of(q, 2, [&](Operators& operators, const Context& context) {
    TensorView logs;
    operators.attention(context, view_of(q), view_of(k), view_of(v), Converter()(options), &logs);
  });
  return {found[1], found[0]};
}

std::vector<Tensor> attention_backward(const Tensor& q, const Tensor& k, const Tensor& v,
                                       const Tensor& out, const Tensor& lse, const Tensor& grad_out,
                                       const AttentionOptions& options) {
  return results_of(q, options.sinks ? 4 : 3, [&](Operators& operators, const Context& context) {
    operators.attention_backward(context, view_of(q), view_of(k), view_of(v),
                                 {view_of(out), view_of(lse), view_of(grad_out)},
                                 Converter()(options));
  });
}

Tensor paged_attention(const Tensor& q, const Tensor& k_pages, const Tensor& v_pages,
                       const Tensor& page_table, const Tensor& query_starts, const Tensor& lengths,
                       const AttentionOptions& options) {
  return result_of(q, [&](Operators& operators, const Context& context) {
    operators.paged_attention(context, view_of(q),
                              {view_of(k_pages), view_of(v_pages), view_of(page_table),
                               view_of(query_starts), view_of(lengths)},
                              Converter()(options));
  });
}

Tensor softmax(const Tensor& x) {
  return result_of(x, [&](Operators& operators, const Context& context) {
    operators.softmax(context, view_of(x));
  });
}

Tensor rms_norm(const Tensor& x, const Tensor& weight, double eps) {
  return result_of(x, [&](Operators& operators, const Context& context) {
    operators.rms_norm(context, view_of(x), view_of(weight), eps);
  });
}

Tensor layer_norm(const Tensor& x, const Tensor& weight, const Tensor& bias, double eps) {
  return result_of(x, [&](Operators& operators, const Context& context) {
    operators.layer_norm(context, view_of(x), view_of(weight), view_of(bias), eps);
  });
}

}  // namespace smalti::v1::ops
