#include "programs/cpu_convolution.h"

namespace smalti::programs {
namespace {

Value positive(const std::string& name) { return T::max(T::Scalar(name, T::int32), 1); }

/// The window's scalars along one axis.
struct Axis {
  explicit Axis(const std::string& name)
      : places(positive("places_" + name)),
        stride(T::Scalar("stride_" + name, T::int32)),
        padding(T::Scalar("padding_" + name, T::int32)),
        spacing(T::Scalar("spacing_" + name, T::int32)) {}

  Value places, stride, padding, spacing;
};

class Convolution {
 public:
  Convolution(DataType type, const Epilogue& epilogue, const CpuTiles& tiles, bool is_ragged)
      : t_(tiles),
        is_ragged_(is_ragged),
        x_(strided_tensor(
            "X",
            joined({T::dynamic("batch"), T::dynamic("rows")},
                   t_.copies_a ? Extents{T::dynamic("row")}
                               : Extents{T::dynamic("taps"), T::dynamic("places"), length_}),
            type)),
        w_(T::Tensor("W", {filters_, all_runs_, length_}, type)),
        y_(T::Tensor("Y", {pixels_, filters_}, epilogue.result)),
        epilogue_(epilogue, sum_type(type), filters_) {}

  void record() {
    if (t_.copies_a) across_.emplace("across");
    const BlockSizes sizes;
    BlockOperands operands{.type = x_.dtype(),
                           .n = filters_,
                           .k = all_runs_ * steps_in_run_ * t_.step,
                           .transpose_b = true,
                           .spare_terms = copied() - t_.step,
                           .copy_a = std::bind_front(&Convolution::gather, this),
                           .pack_b = std::bind_front(&Convolution::pack, this),
                           .store = [&](const Value& i, const Value& j, const Value& sum) {
                             y_(i, j) = epilogue_(sum, j);
                           }};
    if (!t_.copies_a) read_in_place(operands);
    for (auto [bx, by] : T::Kernel(ceil_div(pixels_, sizes.height), ceil_div(filters_, sizes.width),
                                   {.threads = 1})) {
      const Value row = bx * sizes.height;
      multiply_block(t_, sizes, operands,
                     {row, T::min(sizes.height, pixels_ - row), by * sizes.width});
    }
  }

 private:
  /// `body` gets where a step is among the terms, its run, and where it is in that.
  void each_step(const Terms& terms,
                 const std::function<void(const Value&, const Value&, const Value&)>& body) const {
    const Value first = T::let("first", T::max(terms.first / t_.step, 0));
    for (auto step : T::serial(terms.count / t_.step)) {
      const Value run = T::let("run", (first + step) / steps_in_run_);
      body(step * t_.step, run, T::let("steps_before", (first + step) % steps_in_run_) * t_.step);
    }
  }

  void pack(const Panels& panels, const Terms& terms) const {
    if (!is_ragged_) {
      const Buffer w = T::view(w_, {filters_, all_runs_ * length_}, w_.dtype());
      for (auto [panel, j, k] : T::Parallel(panels.count, t_.panel, terms.count))
        panels.at(panel, k, j) = w(panels.column + panel * t_.panel + j, terms.first + k);
      return;
    }
    each_step(terms, [&](const Value& at, const Value& run, const Value& from) {
      for (auto [panel, j, k] : T::Parallel(panels.count, t_.panel, t_.step))
        panels.at(panel, at + k, j) = w_(panels.column + panel * t_.panel + j, run, from + k);
    });
  }

  /// A step is gathered as whole vectors, and the next writes over what is too much.
  int64_t copied() const { return round_up(t_.step, t_.lanes); }

  /// The strip's pixels go line by line, so that only a line's first needs divisions.
  void gather(const Buffer& strip, const Value& top, const Value& rows, const Terms& terms) const {
    const Axis& across = across_.value();
    for (auto line : T::serial(top / across.places, ceil_div(top + rows, across.places))) {
      const Value image = T::let("image", line / down_.places);
      const Value corner = T::let("corner", line % down_.places * down_.stride - down_.padding);
      const Value origin = T::let("origin", line * across.places - top);  // Among the strip's rows.
      const Value first_row = T::let("first_row", T::max(origin, 0));
      const Value end_row =
          T::let("end_row", T::min(T::min(origin + across.places, rows), t_.strip));
      each_step(terms, [&](const Value& at, const Value& run, const Value& from) {
        const Value y = T::let("y", corner + run / runs_ * down_.spacing);
        const Value left = T::let("left", run % runs_ * across.spacing + from - across.padding);
        for (auto i : T::serial(first_row, end_row)) {
          for (auto k : T::Parallel(copied())) {
            const Value value = x_(image, y, left + (i - origin) * across.stride + k);
            strip(i, at + k) = is_ragged_ ? T::if_then_else(from + k < length_, value, 0) : value;
          }
        }
      });
    }
  }

  void read_in_place(BlockOperands& operands) const {
    const Value places = T::max(x_.shape()[3], 1);
    const auto run_of = [this](const Value& k) { return k / t_.step / steps_in_run_; };
    const auto y_of = [=, this](const Value& pixel, const Value& k) {
      return pixel / places % down_.places * down_.stride - down_.padding +
             run_of(k) / runs_ * down_.spacing;
    };
    operands.has_terms = [=, this](const Value& pixel, const Value& k) {
      const Value y = y_of(pixel, k);
      return y >= 0 && y < x_.shape()[1];
    };
    operands.a = [=, this](const Value& pixel, const Value& k, const Extents& sides) {
      return T::Region{x_(pixel / places / down_.places, y_of(pixel, k), run_of(k) % runs_,
                          pixel % places, k / t_.step % steps_in_run_ * t_.step),
                       joined({1, 1, 1}, sides)};
    };
  }

  const CpuTiles& t_;
  bool is_ragged_;
  Value pixels_ = T::dynamic("pixels");
  Value filters_ = T::dynamic("filters");
  Value all_runs_ = T::dynamic("runs");
  Value length_ = T::dynamic("length");
  Value steps_in_run_ = T::max(ceil_div(length_, t_.step), 1);
  Buffer x_, w_, y_;
  FusedEpilogue epilogue_;
  Axis down_{"down"};
  Value runs_ = positive("runs_across");
  std::optional<Axis> across_;
};

}  // namespace

PrimFunc cpu_convolution(DataType type, const Epilogue& epilogue, const CpuTiles& tiles,
                         bool is_ragged) {
  return T::prim_func("convolution",
                      [&] { Convolution(type, epilogue, tiles, is_ragged).record(); });
}

}  // namespace smalti::programs
