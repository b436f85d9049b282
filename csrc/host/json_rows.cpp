// Reads the `features` of a prediction request straight into an array, with simdjson.
//
// It takes only rows that are certainly valid, and declines anything else without saying why.
// codecs/predict_json.py then parses the body again, and words the error.
#ifdef SENSORSERVE_SIMDJSON

#include <simdjson.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <string_view>
#include <vector>

#include "host/python.h"

namespace sensorserve::host {

struct Name {
  const char* text;
  int64_t size;
  int64_t index;

  std::string_view view() const { return {text, static_cast<size_t>(size)}; }
};

// A model's inputs, or one category's labels.
struct Names {
  const Name* sorted;  // By their bytes.
  int64_t count;

  const Name* find(std::string_view key) const {
    const Name* const end = sorted + count;
    const Name* const found =
        std::partition_point(sorted, end, [key](const Name& name) { return name.view() < key; });
    return found != end && found->view() == key ? found : nullptr;
  }
};

struct Inputs {
  Names names;
  const Names* labels;  // By column. A column of numbers has none.
};

// What the reader tells the caller, beside the number of rows.
struct Found {
  int64_t start, end;  // The bytes that `features` takes up, or zeros if there is no other field.
  int64_t window;      // The rows in each window, or 0 if `features` has no windows.
};

namespace {

namespace json = simdjson::ondemand;

constexpr double kUnknownCategory = -1;  // As in model/categories.py.

// Each function returns false to decline. simdjson declines by throwing.
class RowReader {
 public:
  RowReader(const Inputs& inputs, double* readings, int64_t max_rows)
      : names_(inputs.names), labels_(inputs.labels), readings_(readings), max_rows_(max_rows) {}

  int64_t rows() const { return rows_; }
  int64_t window() const { return window_; }

  // `features` is one row, a list of rows, or a list of windows of one length.
  bool read_features(json::value features) {
    if (features.type() == json::json_type::object) return read_row(features);
    int64_t flat = 0;
    for (json::value item : features.get_array()) {
      if (!item.is_scalar()) {
        if (flat > 0 || !read_row_or_window(item)) return false;
      } else if (rows_ > 0 || flat == names_.count || !read_reading(item, flat++, readings_)) {
        return false;
      }
    }
    if (flat == names_.count) rows_ = 1;
    return rows_ > 0;
  }

 private:
  bool read_row_or_window(json::value item) {
    if (item.type() == json::json_type::object) return window_ == 0 && read_row(item);
    if (rows_ == max_rows_) return false;
    const int64_t first = rows_;
    int64_t count = 0;
    for (json::value element : item.get_array()) {
      if (!element.is_scalar()) {
        if (count > 0 || !read_row(element)) return false;
      } else if (rows_ > first || count == names_.count ||
                 !read_reading(element, count++, readings_ + first * names_.count)) {
        return false;
      }
    }
    if (count > 0) {
      ++rows_;
      return count == names_.count && window_ == 0;
    }
    if (first == 0) window_ = rows_;
    return window_ > 0 && rows_ - first == window_;
  }

  bool read_row(json::value row) {
    if (rows_ == max_rows_) return false;
    double* const out = readings_ + rows_++ * names_.count;
    return row.type() == json::json_type::array ? by_position(row.get_array(), out)
                                                : by_name(row.get_object(), out);
  }

  bool by_position(json::array row, double* out) const {
    int64_t count = 0;
    for (json::value reading : row) {
      if (count == names_.count || !read_reading(reading, count++, out)) return false;
    }
    return count == names_.count;
  }

  // Rows nearly always share one order of keys, so the last row's order is tried first.
  bool by_name(json::object row, double* out) {
    last_order_.resize(names_.count, names_.sorted);
    last_set_in_row_.resize(names_.count);
    int64_t count = 0;
    for (json::field field : row) {
      if (count == names_.count) return false;
      const Name*& name = last_order_[count++];
      std::string_view key = field.escaped_key();
      if (key.find('\\') != key.npos) key = field.unescaped_key();
      if (name->view() != key && !(name = names_.find(key))) return false;
      if (last_set_in_row_[name->index] == rows_) return false;  // A repeated key.
      last_set_in_row_[name->index] = rows_;
      if (!read_reading(field.value(), name->index, out)) return false;
    }
    return count == names_.count;
  }

  // A category becomes its label's index, as in Column.index_of.
  bool read_reading(json::value value, int64_t column, double* row) const {
    double& out = row[column];
    if (labels_[column].count == 0) {
      if (value.get_double().get(out) == simdjson::SUCCESS) return std::isfinite(out);
    } else if (value.type() == json::json_type::string) {
      const std::string_view text = value.get_string();
      const Name* const label = labels_[column].find(text);
      out = label ? label->index : text.empty() ? NAN : kUnknownCategory;
      return true;
    }
    out = NAN;
    return value.is_null();
  }

  const Names names_;
  const Names* const labels_;
  double* const readings_;  // [max_rows, inputs]
  const int64_t max_rows_;
  int64_t rows_ = 0, window_ = 0;
  std::vector<const Name*> last_order_;
  std::vector<int64_t> last_set_in_row_;  // By column. Rows count from 1 here.
};

struct Workspace {
  json::parser parser;
  std::vector<char> text;  // simdjson reads a little past the end.
};

bool read_body(Workspace& workspace, std::string_view body, RowReader& reader, Found& found) {
  std::vector<char>& text = workspace.text;
  text.resize(std::max(text.size(), body.size() + simdjson::SIMDJSON_PADDING));
  std::memcpy(text.data(), body.data(), body.size());
  json::document document = workspace.parser.iterate(text.data(), body.size(), text.size());
  int64_t fields = 0;
  for (json::field field : document.get_object()) {
    ++fields;
    if (std::string_view(field.unescaped_key()) != "features") continue;
    found.start = field.value().raw_json_token().data() - text.data();
    if (reader.rows() > 0 || !reader.read_features(field.value())) return false;
    found.end = static_cast<const char*>(document.current_location()) - text.data();
  }
  if (fields == 1 && document.at_end()) found.start = found.end = 0;
  found.window = reader.window();
  return reader.rows() > 0;
}

}  // namespace

// Returns the number of rows, or 0 to decline. The body's other fields are not validated.
// `max_rows` is at least 1.
int64_t read_rows(const Inputs* inputs, const char* body, int64_t size, double* readings,
                  int64_t max_rows, Found* found) {
  constexpr int64_t kKeptBytes = 1 << 20;  // A larger body's workspace is given back at once.
  thread_local Workspace kept;
  try {
    Workspace temporary;
    RowReader reader(*inputs, readings, max_rows);
    const std::string_view text(body, size);
    return read_body(size <= kKeptBytes ? kept : temporary, text, reader, *found) ? reader.rows()
                                                                                  : 0;
  } catch (const std::exception&) {
    return 0;
  }
}

SENSORSERVE_BUILTIN(read_rows, released_if_large);

}  // namespace sensorserve::host

#endif
