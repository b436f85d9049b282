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

namespace sensorserve::host {

struct InputName {
  const char* text;
  int64_t size;
  int64_t column;

  std::string_view view() const { return {text, static_cast<size_t>(size)}; }
};

struct InputNames {
  const InputName* sorted;  // By their bytes.
  int64_t count;
};

namespace {

namespace json = simdjson::ondemand;

// Each function returns false to decline. simdjson declines by throwing.
class RowReader {
 public:
  RowReader(const InputNames& names, double* readings, int64_t max_rows)
      : names_(names), readings_(readings), max_rows_(max_rows) {}

  int64_t rows() const { return rows_; }

  // `features` is one row, or a list of rows.
  bool read_features(json::value features) {
    if (features.type() == json::json_type::object) return read_row(features);
    int64_t flat = 0;
    for (json::value item : features.get_array()) {
      if (!item.is_scalar()) {
        if (flat > 0 || !read_row(item)) return false;
      } else if (rows_ > 0 || flat == names_.count || !read_number(item, readings_[flat++])) {
        return false;
      }
    }
    if (flat == names_.count) rows_ = 1;
    return rows_ > 0;
  }

 private:
  bool read_row(json::value row) {
    if (rows_ == max_rows_) return false;
    double* const out = readings_ + rows_++ * names_.count;
    return row.type() == json::json_type::array ? by_position(row.get_array(), out)
                                                : by_name(row.get_object(), out);
  }

  bool by_position(json::array row, double* out) const {
    int64_t count = 0;
    for (json::value reading : row) {
      if (count == names_.count || !read_number(reading, out[count++])) return false;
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
      const InputName*& name = last_order_[count++];
      std::string_view key = field.escaped_key();
      if (key.find('\\') != key.npos) key = field.unescaped_key();
      if (name->view() != key && !(name = find(key))) return false;
      if (last_set_in_row_[name->column] == rows_) return false;  // A repeated key.
      last_set_in_row_[name->column] = rows_;
      if (!read_number(field.value(), out[name->column])) return false;
    }
    return count == names_.count;
  }

  const InputName* find(std::string_view key) const {
    const InputName* const end = names_.sorted + names_.count;
    const InputName* const found = std::partition_point(
        names_.sorted, end, [key](const InputName& name) { return name.view() < key; });
    return found != end && found->view() == key ? found : nullptr;
  }

  static bool read_number(json::value value, double& out) {
    if (value.get_double().get(out) == simdjson::SUCCESS) return std::isfinite(out);
    out = NAN;
    return value.is_null();
  }

  const InputNames names_;
  double* const readings_;  // [max_rows, inputs]
  const int64_t max_rows_;
  int64_t rows_ = 0;
  std::vector<const InputName*> last_order_;
  std::vector<int64_t> last_set_in_row_;  // By column. Rows count from 1 here.
};

struct Workspace {
  json::parser parser;
  std::vector<char> text;  // simdjson reads a little past the end.
};

bool read_body(Workspace& workspace, std::string_view body, RowReader& reader, int64_t* span) {
  std::vector<char>& text = workspace.text;
  text.resize(std::max(text.size(), body.size() + simdjson::SIMDJSON_PADDING));
  std::memcpy(text.data(), body.data(), body.size());
  json::document document = workspace.parser.iterate(text.data(), body.size(), text.size());
  int64_t fields = 0;
  for (json::field field : document.get_object()) {
    ++fields;
    if (std::string_view(field.unescaped_key()) != "features") continue;
    span[0] = field.value().raw_json_token().data() - text.data();
    if (reader.rows() > 0 || !reader.read_features(field.value())) return false;
    span[1] = static_cast<const char*>(document.current_location()) - text.data();
  }
  if (fields == 1 && document.at_end()) span[0] = span[1] = 0;
  return reader.rows() > 0;
}

}  // namespace

// Returns the number of rows, or 0 to decline. `span` gets the bytes that `features` takes up, and
// the rest is not validated; or zeros, if the body is valid and has no other field.
// `max_rows` is at least 1.
extern "C" __attribute__((visibility("default"))) int64_t
sensorserve_read_rows(const InputNames* names, const char* body, int64_t size, double* readings,
                      int64_t max_rows, int64_t* span) {
  constexpr int64_t kKeptBytes = 1 << 20;  // A larger body's workspace is given back at once.
  thread_local Workspace kept;
  try {
    Workspace temporary;
    RowReader reader(*names, readings, max_rows);
    const std::string_view text(body, size);
    return read_body(size <= kKeptBytes ? kept : temporary, text, reader, span) ? reader.rows() : 0;
  } catch (const std::exception&) {
    return 0;
  }
}

}  // namespace sensorserve::host

#endif
