// Takes readings to predictions in one call: range checks, scaling, windows, the network, quality.
//
// It answers rows that are good, out of range or short of history. It declines if a reading that an
// answer needs is missing or makes its row bad, and inference/predictor.py then takes the steps one
// at a time. Those steps are also its reference, in each model's start-up check.
#include <algorithm>
#include <cmath>
#include <cstring>
#include <memory>
#include <string_view>
#include <vector>

#include "host/network_call.h"
#include "host/python.h"
#include "math/scaling.h"

namespace sensorserve::host {
namespace {

template <typename Entry>
struct Table {
  const Entry* entries;
  int64_t count;

  const Entry* begin() const { return entries; }
  const Entry* end() const { return entries + count; }
};

// A column of whole numbers, or of a category's indices.
struct WholeColumn {
  double index, low, high;

  template <typename Value>
  bool is_valid_in(const Value* row) const {
    const double value = row[static_cast<int64_t>(index)];
    return value >= low && value <= high && value == static_cast<int64_t>(value);
  }
};

struct Pipeline {
  const Network* network;
  const Scaling* scaling;
  int64_t window;
  Table<double> bounds;     // The first four fields of InputColumn, as [4, inputs].
  Table<double> sentinels;  // [count, inputs], padded with NaN.
  Table<WholeColumn> whole_inputs, whole_outputs;
  Table<int64_t> latest_only;  // The inputs whose flags count in a window's last row alone.
};

// What `predict` returns: kDeclined, or which of `flags` and `is_short` it has filled in.
enum Outcome { kDeclined = -1, kFlagged = 1, kShort = 2 };

// Rows of float64 readings, with their strides in bytes.
struct Readings {
  const char* data = nullptr;
  int64_t rows = 0, row_stride = 0, column_stride = 0;

  Readings slice(int64_t first, int64_t count) const {
    return {data + first * row_stride, count, row_stride, column_stride};
  }
};

struct Series {
  Readings history, readings;
};

// Finds each series' rows in the caller's arrays, and holds those in place.
class SeriesList {
 public:
  // Returns false unless the arrays are float64 matrices of this width, which `lengths` fits.
  bool read(PyObject* pairs, PyObject* lengths, int64_t width) {
    const intptr_t count = PySequence_Size(pairs);
    if (count < 0) throw python::Raised{};
    buffers_.reset(new python::Buffer[2 * count]);
    series_.resize(count);
    for (intptr_t i = 0; i < count; ++i) {
      const python::Reference pair(PySequence_GetItem(pairs, i));
      const python::Reference history(PySequence_GetItem(pair, 0));
      const python::Reference readings(PySequence_GetItem(pair, 1));
      if (!open(readings, width, buffers_[2 * i], series_[i].readings)) return false;
      if (Py_IsNone(history)) continue;
      if (!open(history, width, buffers_[2 * i + 1], series_[i].history)) return false;
    }
    return Py_IsNone(lengths) || (count == 1 && cut(series_[0], lengths));
  }

  std::vector<Series>& series() { return series_; }

 private:
  static constexpr int kDescribed = python::kStrided | python::kWithFormat;

  static bool open(PyObject* array, int64_t width, python::Buffer& buffer, Readings& readings) {
    const Py_buffer& view = buffer.open(array, kDescribed);
    if (view.ndim != 2 || view.shape[1] != width || std::string_view(view.format) != "d") {
      return false;
    }
    readings = {static_cast<char*>(view.buf), view.shape[0], view.strides[0], view.strides[1]};
    return true;
  }

  bool cut(Series whole, PyObject* lengths) {
    python::Buffer buffer;
    const Py_buffer& view = buffer.open(lengths, kDescribed);
    const std::string_view format = view.format;
    if (view.ndim != 2 || view.shape[1] != 2 || (format != "l" && format != "q")) return false;
    series_.resize(view.shape[0]);
    const char* at = static_cast<char*>(view.buf);
    const auto take = [](Readings& rest, const char* length, Readings& taken) {
      const int64_t rows = *reinterpret_cast<const int64_t*>(length);
      if (rows < 0 || rows > rest.rows) return false;
      taken = rest.slice(0, rows), rest = rest.slice(rows, rest.rows - rows);
      return true;
    };
    for (Series& series : series_) {
      if (!take(whole.history, at, series.history)) return false;
      if (!take(whole.readings, at + view.strides[1], series.readings)) return false;
      at += view.strides[0];
    }
    return true;
  }

  std::unique_ptr<python::Buffer[]> buffers_;
  std::vector<Series> series_;
};

// Checks and scales rows, one after another, into one matrix.
template <typename Scaled>
class ScaledRows {
 public:
  ScaledRows(const Pipeline& model, int64_t capacity)
      : model_(model),
        width_(model.scaling->input_count),
        capacity_(capacity),
        scaled_(new Scaled[capacity * width_]) {}

  int64_t count() const { return count_; }
  const Scaled* scaled() const { return scaled_.get(); }
  // [rows, inputs], or null if every reading is in range.
  const uint8_t* flags() const { return flags_.empty() ? nullptr : flags_.data(); }

  // Returns false to decline.
  bool append(const Readings& readings) {
    std::vector<double> dense(readings.column_stride == sizeof(double) ? 0 : width_);
    for (int64_t r = 0; r < readings.rows; ++r, ++count_) {
      const char* const start = readings.data + r * readings.row_stride;
      for (size_t i = 0; i < dense.size(); ++i) {
        dense[i] = *reinterpret_cast<const double*>(start + int64_t(i) * readings.column_stride);
      }
      const double* row = dense.empty() ? reinterpret_cast<const double*>(start) : dense.data();
      if (!scale(row) && !flag(row)) return false;
      for (const WholeColumn& column : model_.whole_inputs) {
        if (!column.is_valid_in(row)) return false;
      }
    }
    return true;
  }

 private:
  using Pair = double __attribute__((vector_size(16)));
  typedef Scaled ScaledPair __attribute__((vector_size(2 * sizeof(Scaled))));

  // Returns whether every reading is in range, and none is a sentinel. The divisions take most of
  // the time, so it does two at once.
  bool scale(const double* row) {
    const int64_t width = width_;
    const double *const bounds = model_.bounds.entries, *const sentinels = model_.sentinels.entries;
    Scaled* const scaled = scaled_.get() + count_ * width;
    auto plain = Pair{} == Pair{};
    const auto step = [&](int64_t i, auto load, size_t count) {
      const Pair reading = load(row + i), mean = load(bounds + i), scale = load(bounds + width + i);
      const ScaledPair result = __builtin_convertvector((reading - mean) / scale, ScaledPair);
      std::memcpy(scaled + i, &result, count * sizeof(Scaled));
      plain &=
          (reading >= load(bounds + 2 * width + i)) & (reading <= load(bounds + 3 * width + i));
      for (int64_t k = 0; k < model_.sentinels.count; ++k) {
        plain &= reading != load(sentinels + k * width + i);
      }
    };
    const auto two = [](const double* at) { return Pair{at[0], at[1]}; };
    const auto one = [](const double* at) { return Pair{at[0], at[0]}; };
    for (int64_t i = 0; i + 1 < width; i += 2) step(i, two, 2);
    if (width % 2) step(width - 1, one, 1);
    return plain[0] & plain[1];
  }

  // Flags the readings that are out of range. Returns false if one is missing, or swamps its row.
  bool flag(const double* row) {
    flags_.resize(capacity_ * width_);
    for (int64_t i = 0; i < width_; ++i) {
      const InputColumn& column = model_.scaling->inputs[i];
      if (!(row[i] >= column.floor && row[i] <= column.ceiling)) return false;
      for (int64_t k = 0; k < model_.sentinels.count; ++k) {
        if (row[i] == model_.sentinels.entries[k * width_ + i]) return false;
      }
      if (row[i] < column.low || row[i] > column.high) flags_[count_ * width_ + i] = kOutOfRange;
    }
    return true;
  }

  const Pipeline& model_;
  const int64_t width_, capacity_;
  const std::unique_ptr<Scaled[]> scaled_;
  std::vector<uint8_t> flags_;
  int64_t count_ = 0;
};

// Gives each answer the flags of its window's rows, in one pass over those.
void flag_windows(const Pipeline& model, const SeriesCall& call, const uint8_t* by_row,
                  uint8_t* flags, uint8_t* quality) {
  const int64_t width = model.scaling->input_count;
  std::vector<int64_t> flagged_until(width);  // One past each input's latest flagged row.
  for (int64_t answer = 0, row = 0; answer < call.answers; ++answer, flags += width) {
    const int64_t first = call.first[answer], last = call.last[answer];
    for (; row <= last; ++row) {
      for (int64_t i = 0; i < width; ++i) {
        if (by_row[row * width + i]) flagged_until[i] = row + 1;
      }
    }
    for (int64_t i = 0; i < width; ++i) flags[i] = flagged_until[i] > first ? kOutOfRange : kNone;
    for (const int64_t i : model.latest_only) flags[i] = by_row[last * width + i];
    if (std::memchr(flags, kOutOfRange, width)) quality[answer] = kUncertain;
  }
}

void unscale(const Pipeline& model, int64_t answers, float* predictions, uint8_t* quality) {
  const Scaling scaling = *model.scaling;  // Copies, which the byte stores below cannot alias.
  const Table<WholeColumn> whole = model.whole_outputs;
  for (int64_t answer = 0; answer < answers; ++answer, predictions += scaling.output_count) {
    for (const WholeColumn& column : whole) {
      if (!column.is_valid_in(predictions)) quality[answer] = kBad;
    }
    scaling.postprocess(predictions, predictions, quality[answer]);
  }
}

// `pairs` holds each series' history, or None, and its readings. With `lengths`, its one pair holds
// those of all the series, as a Fleet does.
template <typename Scaled>
int predict_in(const Pipeline* model, PyObject* pairs, PyObject* lengths, int64_t answers,
               float* predictions,  // [answers, outputs]
               uint8_t* quality,    // [answers]
               uint8_t* flags,      // [answers, inputs]
               bool* is_short) {    // [answers]
  const Network& network = *model->network;
  const int64_t window = model->window;
  SeriesList given;
  if (!given.read(pairs, lengths, model->scaling->input_count)) return kDeclined;
  int64_t earlier = 0, found = 0;
  for (auto& [history, readings] : given.series()) {
    const int64_t kept = std::min(history.rows, window - 1);
    history = history.slice(history.rows - kept, kept);
    earlier += kept, found += readings.rows;
  }
  if (found != answers) return kDeclined;

  const python::WithoutGil others_run(answers > network.tiny_rows);
  ScaledRows<Scaled> rows(*model, earlier + answers);
  const std::unique_ptr<int64_t[]> edges(new int64_t[2 * answers]);
  int64_t *const first = edges.get(), *const last = first + answers, answer = 0;
  int outcome = 0;
  for (const auto& [history, readings] : given.series()) {
    const int64_t start = rows.count();
    if (!rows.append(history) || !rows.append(readings)) return kDeclined;
    for (int64_t end = rows.count(), row = end - readings.rows; row < end; ++row, ++answer) {
      const bool lacks_rows = row + 1 - window < start;
      first[answer] = lacks_rows ? start : row + 1 - window, last[answer] = row;
      is_short[answer] = lacks_rows, quality[answer] = lacks_rows ? kUncertain : kGood;
      outcome |= lacks_rows ? kShort : 0;
    }
  }
  const NetworkCall by_row{network.prepared, answers, rows.scaled(), predictions};
  const float* const series = static_cast<const float*>(by_row.x);  // Only if it has a window.
  const SeriesCall call{network.prepared, answers, window, series, first, last, predictions};
  if (!(window == 1 ? network.run(&by_row) : network.run_series(&call))) throw std::bad_alloc();
  if (rows.flags()) {
    flag_windows(*model, call, rows.flags(), flags, quality);
    outcome |= kFlagged;
  }
  unscale(*model, answers, predictions, quality);
  return outcome;
}

int predict(const Pipeline* model, PyObject* pairs, PyObject* lengths, int64_t answers,
            float* predictions, uint8_t* quality, uint8_t* flags, bool* is_short) {
  return (model->network->takes_float64 ? predict_in<double>
                                        : predict_in<float>)(model, pairs, lengths, answers,
                                                             predictions, quality, flags, is_short);
}

}  // namespace

SENSORSERVE_BUILTIN(predict, left_to_function);

}  // namespace sensorserve::host
