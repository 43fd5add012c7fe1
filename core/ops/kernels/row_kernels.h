#pragma once

// The kernels around the matrix products of a bag in device memory; see launch.h. Memory traffic
// limits them, so they select element types at run time, with branches that all threads share.

#include <c10/core/ScalarType.h>
#include <c10/util/BFloat16.h>
#include <c10/util/Half.h>

#include <cstdint>

#include "core/ops/kernels/kernels.h"
#include "core/ops/kernels/row_faults.h"
#include "core/ops/kernels/row_noise.h"

namespace slideaug {

// The consecutive columns that one thread processes.
inline constexpr int kGroupWidth = 8;

template <typename T>
struct alignas(kPacketBytes) ColumnGroup {
  T lanes[kGroupWidth];  // NOLINT(modernize-avoid-c-arrays): std::array is not device code

  // Reads `count` values, or kGroupWidth if that is fewer, and sets the other lanes to zero.
  static SLIDEAUG_HOST_DEVICE ColumnGroup Load(const T* source, int count) {
    if (IsWhole(source, count)) return *reinterpret_cast<const ColumnGroup*>(source);
    ColumnGroup group{};
    for (int lane = 0; lane < kGroupWidth; ++lane) {
      if (lane < count) group.lanes[lane] = source[lane];
    }
    return group;
  }

  SLIDEAUG_HOST_DEVICE void Store(T* target, int count) const {
    if (IsWhole(target, count)) {
      *reinterpret_cast<ColumnGroup*>(target) = *this;
      return;
    }
    for (int lane = 0; lane < kGroupWidth; ++lane) {
      if (lane < count) target[lane] = lanes[lane];
    }
  }

  static SLIDEAUG_HOST_DEVICE bool IsWhole(const T* address, int count) {
    return count >= kGroupWidth && reinterpret_cast<uintptr_t>(address) % kPacketBytes == 0;
  }

  template <typename Target>
  SLIDEAUG_HOST_DEVICE ColumnGroup<Target> Convert() const {
    ColumnGroup<Target> group;
    for (int lane = 0; lane < kGroupWidth; ++lane)
      group.lanes[lane] = static_cast<Target>(lanes[lane]);
    return group;
  }

  // Whether any lane is NaN or infinite, in which case its product with zero is NaN.
  SLIDEAUG_HOST_DEVICE bool HasFault() const {
    decltype(lanes[0] * 0.F) sum = 0;
    for (const T value : lanes) sum += value * 0.F;
    return sum != 0;
  }
};

using FloatGroup = ColumnGroup<float>;

// A row-major matrix of any floating-point type.
struct MatrixView {
  void* data;
  c10::ScalarType dtype;
  int64_t row_stride;  // In elements. With 0, all rows are the same.

  // Returns `function(address)`, with the typed address of an element.
  template <typename Function>
  SLIDEAUG_HOST_DEVICE auto Visit(int64_t row, int column, const Function& function) const {
    const int64_t index = row * row_stride + column;
    switch (dtype) {
      case c10::ScalarType::Half: return function(static_cast<c10::Half*>(data) + index);
      case c10::ScalarType::BFloat16: return function(static_cast<c10::BFloat16*>(data) + index);
      case c10::ScalarType::Double: return function(static_cast<double*>(data) + index);
      default: return function(static_cast<float*>(data) + index);
    }
  }

  SLIDEAUG_HOST_DEVICE float LoadValue(int64_t row, int column) const {
    return Visit(row, column, [](auto* source) { return static_cast<float>(*source); });
  }

  // If `fault` is not null, these two set it when a value in the matrix is not finite.
  SLIDEAUG_HOST_DEVICE FloatGroup LoadGroup(int64_t row, int column, int count,
                                            uint8_t* fault = nullptr) const {
    return Visit(row, column, [&]<typename T>(T* source) {
      const ColumnGroup<T> group = ColumnGroup<T>::Load(source, count);
      if (fault != nullptr && group.HasFault()) *fault = 1;
      return group.template Convert<float>();
    });
  }

  SLIDEAUG_HOST_DEVICE void StoreGroup(int64_t row, int column, int count, const FloatGroup& values,
                                       uint8_t* fault = nullptr) const {
    Visit(row, column, [&]<typename T>(T* target) {
      const ColumnGroup<T> group = values.template Convert<T>();
      if (fault != nullptr && group.HasFault()) *fault = 1;
      group.Store(target, count);
    });
  }
};

// Grid: (1, 1, the larger of `row_count` and `sample_value_count`). Clears a chunk's faults, and
// copies the rows for the distribution check before they are overwritten.
struct PrepareReportKernel {
  RowFaults* faults;
  int64_t row_count;
  MatrixView sampled_rows;
  float* sample;
  int64_t sample_value_count;
  int width;

  SLIDEAUG_HOST_DEVICE void operator()(int /*unused*/, int /*unused*/, int index) const {
    if (index < row_count) faults[index] = {0, 0};
    if (index < sample_value_count)
      sample[index] = sampled_rows.LoadValue(index / width, index % width);
  }
};

// Grid: (row, 1, column group). `output` is null if the rows are only checked.
struct CopyRowsKernel {
  MatrixView input;
  void* output;
  RowFaults* faults;
  int width;

  SLIDEAUG_HOST_DEVICE void operator()(int64_t row, int /*unused*/, int group_index) const {
    const int column = group_index * kGroupWidth;
    input.Visit(row, column, [&]<typename T>(T* source) {
      const ColumnGroup<T> group = ColumnGroup<T>::Load(source, width - column);
      if (group.HasFault()) faults[row].input = 1;
      if (output != nullptr)
        group.Store(static_cast<T*>(output) + row * width + column, width - column);
    });
  }
};

// Grid: (row, 1, column group).
struct StandardizeRowsKernel {
  MatrixView input, output;
  const float* mean;
  const float* inverse_scale;
  int width;

  SLIDEAUG_HOST_DEVICE void operator()(int64_t row, int /*unused*/, int group_index) const {
    const int column = group_index * kGroupWidth;
    const int count = width - column;
    FloatGroup values = input.LoadGroup(row, column, count);
    const FloatGroup means = FloatGroup::Load(mean + column, count);
    const FloatGroup factors = FloatGroup::Load(inverse_scale + column, count);
    for (int lane = 0; lane < kGroupWidth; ++lane)
      values.lanes[lane] = (values.lanes[lane] - means.lanes[lane]) * factors.lanes[lane];
    output.StoreGroup(row, column, count, values);
  }
};

// The part of a paired model's residual that lies outside its axes.
struct alignas(kPacketBytes) PairedTail {
  float row_gain;
  TriangularNoise noise;
};

// Grid: (row, 1, column group). Writes input + scale * residual. Each thread reads its inputs
// before it writes the same columns, so the two matrices may be the same.
struct AddResidualsKernel {
  MatrixView input, output, residuals;
  const float* mean;
  const float* scale;
  const PairedTail* tails;  // One for each row, or null.
  RowFaults* faults;
  int width;

  SLIDEAUG_HOST_DEVICE void operator()(int64_t row, int /*unused*/, int group_index) const {
    const int column = group_index * kGroupWidth;
    const int count = width - column;
    // The other loads precede the one that may store a fault, so that all are in flight together.
    FloatGroup residual = residuals.LoadGroup(row, column, count);
    const FloatGroup scales = FloatGroup::Load(scale + column, count);
    FloatGroup values = input.LoadGroup(row, column, count, &faults[row].input);
    if (tails != nullptr) {
      const PairedTail tail = tails[row];
      const FloatGroup means = FloatGroup::Load(mean + column, count);
      for (int lane = 0; lane < kGroupWidth; ++lane) {
        residual.lanes[lane] += tail.noise.GetValue(column + lane);
        // A constant feature does not change.
        if (scales.lanes[lane] > 0)
          values.lanes[lane] += tail.row_gain * (values.lanes[lane] - means.lanes[lane]);
      }
    }
    for (int lane = 0; lane < kGroupWidth; ++lane)
      values.lanes[lane] += scales.lanes[lane] * residual.lanes[lane];
    output.StoreGroup(row, column, count, values, &faults[row].output);
  }
};

// Grid: (row, 1, column group). Samples a paired model's coordinates along its axes, and
// computes each row's tail. See PairedNetwork for the terms.
struct PairedCoordinatesKernel {
  MatrixView linear;     // (N, rank). Receives the coordinates.
  MatrixView projected;  // (N, rank + 3): the hidden layer's part of the mean, then the scalars.
  MatrixView gain, deviation;
  float row_gain_bias, tail_deviation_bias, deviation_factor_bias;
  float mean_scale, noise_scale;
  uint64_t random_key;
  int64_t first_index;
  const int64_t* indices;  // See RowBlock. May be null.
  PairedTail* tails;
  int rank;

  SLIDEAUG_HOST_DEVICE void operator()(int64_t row, int /*unused*/, int group_index) const {
    const int column = group_index * kGroupWidth;
    const int count = rank - column;
    FloatGroup values = linear.LoadGroup(row, column, count);
    const FloatGroup corrections = projected.LoadGroup(row, column, count);
    const FloatGroup gains = gain.LoadGroup(0, column, count);
    const FloatGroup deviations = deviation.LoadGroup(0, column, count);
    const float noise_factor =
        noise_scale * (projected.LoadValue(row, rank + 2) + deviation_factor_bias);
    const int64_t row_index = indices != nullptr ? indices[row] : first_index + row;
    const HashedNormalNoise noise = HashedNormalNoise::Create(random_key, row_index);
    const auto sample_coordinate = [&](int lane, float normal_value) {
      const float mean = values.lanes[lane] * gains.lanes[lane] + corrections.lanes[lane];
      values.lanes[lane] = mean_scale * mean + noise_factor * deviations.lanes[lane] * normal_value;
    };
    for (int lane = 0; lane < kGroupWidth; lane += 2) {
      const NormalPair pair = noise.GetPair((column + lane) / 2);
      sample_coordinate(lane, pair.first);
      sample_coordinate(lane + 1, pair.second);
    }
    linear.StoreGroup(row, column, count, values);
    if (group_index != 0) return;
    const float tail_deviation = projected.LoadValue(row, rank + 1) + tail_deviation_bias;
    tails[row] = {mean_scale * (projected.LoadValue(row, rank) + row_gain_bias),
                  TriangularNoise::Create(random_key, row_index, noise_scale * tail_deviation)};
  }
};

// Grid: (1, 1, row). Writes the counters, the draw counters and the conditions of RowRandomInputs,
// one after the other, for consecutive rows that share one draw.
struct RowCountersKernel {
  int64_t* output;
  int64_t row_count;
  int64_t random_key, draw_key, first_index, condition;

  SLIDEAUG_HOST_DEVICE void operator()(int /*unused*/, int /*unused*/, int64_t row) const {
    output[2 * row] = random_key;
    output[2 * row + 1] = first_index + row;
    output[2 * (row_count + row)] = draw_key;
    output[2 * (row_count + row) + 1] = 0;
    output[4 * row_count + row] = condition;
  }
};

}  // namespace slideaug
