// A CPU's counterpart of a CUDA graph: the kernels that some Python code ran, to be run again on
// the same memory with no interpreter, check or allocation between them.
#pragma once

#include "bindings.h"

namespace smalti::python {

/// Keeps a new tensor for as long as the graph that the calling thread is capturing, if any.
void keep_for_graph(nb::handle tensor);

}  // namespace smalti::python
