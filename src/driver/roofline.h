// A function's place on its machine's roofline.
#pragma once

#include "cost/model.h"

namespace smalti {

struct Roofline {
  /// Those of its products; or else, if it has none, those on its elements.
  double operations = 0;
  double bytes = 0;  ///< Of its tensors, each counted at most once for a kernel.
  double peak_operations_per_second = 0;
  double peak_bytes_per_second = 0;
};

/// The peaks are the maker's where the machine's file states them, and else the model's.
Roofline roofline_of(const cost::Workload& workload, const cost::Model& model);

}  // namespace smalti
