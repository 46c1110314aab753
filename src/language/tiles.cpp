#include "language/trace.h"

namespace smalti::v1::language {
namespace {

using detail::Access;

/// Gives `work` the builder, and the slice that it writes.
template <typename Work>
void write_to(const Region& destination, const Work& work) {
  detail::record(Access::line_of(destination), [&](Builder& builder) {
    const Slice written = Access::slice_of(destination);
    work(builder, written);
    detail::note_store(written.buffer());
  });
}

void reduce_by(Op op, const Region& source, const Region& destination, ReduceOptions options) {
  write_to(destination, [&](Builder& builder, const Slice& written) {
    builder.reduce(op, Access::slice_of(source), written,
                   {.axis = options.dim, .clear = options.clear});
  });
}

void multiply(const Region& a, const std::optional<Slice>& metadata, const Region& b,
              const Region& c, const GemmOptions& options) {
  write_to(c, [&](Builder& builder, const Slice& written) {
    builder.gemm(
        Access::slice_of(a), Access::slice_of(b), written,
        {options.transpose_A, options.transpose_B, detail::unwrap(options.clear_accum.value),
         static_cast<WarpPolicy>(options.policy), false, metadata});
  });
}

}  // namespace

void copy(const Region& source, const Region& destination, CopyOptions options) {
  write_to(destination, [&](Builder& builder, const Slice& written) {
    builder.copy(Access::slice_of(source), written,
                 {.eviction = static_cast<smalti::Eviction>(options.eviction_policy)});
  });
}

void fill(const Region& destination, const Operand& value) {
  write_to(destination, [&](Builder& builder, const Slice& written) {
    builder.fill(written, detail::unwrap(value.value, true));
  });
}

void gemm(const Region& a, const Region& b, const Region& c, const GemmOptions& options) {
  multiply(a, std::nullopt, b, c, options);
}

void gemm_sp(const Region& kept, const Region& metadata, const Region& b, const Region& c,
             const GemmOptions& options) {
  multiply(kept, Access::slice_of(metadata), b, c, options);
}

void reduce_sum(const Region& source, const Region& destination, ReduceOptions options) {
  reduce_by(Op::Add, source, destination, options);
}

void reduce_max(const Region& source, const Region& destination, ReduceOptions options) {
  reduce_by(Op::Max, source, destination, options);
}

void reduce_min(const Region& source, const Region& destination, ReduceOptions options) {
  reduce_by(Op::Min, source, destination, options);
}

void cumsum(const Region& source, const Region& destination, int dim) {
  write_to(destination, [&](Builder& builder, const Slice& written) {
    builder.scan(Op::Add, Access::slice_of(source), written, dim);
  });
}

}  // namespace smalti::v1::language
