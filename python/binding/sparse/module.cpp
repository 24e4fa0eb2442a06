// The module burnish._sparse. python/burnish/_sparse.pyi describes it.

#include <pybind11/functional.h>
#include <pybind11/numpy.h>
#include <pybind11/stl.h>
#include <pybind11/stl/filesystem.h>
#include <torch/csrc/utils/pybind.h>

#include "../options.h"
#include "burnish/sparse/clicks/text.h"
#include "burnish/sparse/clicks/trainer.h"

namespace burnish::sparse {
namespace {

namespace py = pybind11;
using namespace py::literals;

using Path = std::filesystem::path;
using SharedRequest = std::shared_ptr<LookupRequest>;

template <typename T>
using Array = py::array_t<T, py::array::c_style | py::array::forcecast>;

template <typename T>
std::span<const T> span_of(const Array<T>& array) {
  return {array.data(), static_cast<size_t>(array.size())};
}

void bind_table(py::module_& module) {
  py::class_<LookupRequest, SharedRequest>(module, "LookupRequest")
      .def_readonly("examples", &LookupRequest::examples);
  const auto make = [](const std::string& options, const std::string& device, const World& world) {
    return std::make_unique<Table>(parse_options<TableOptions>(options), at::Device(device), world);
  };
  const auto prepare = [](Table& table, int64_t examples, const Tensor& keys,
                          const std::optional<Tensor>& offsets) {
    return table.prepare({examples, keys, offsets.value_or(Tensor())});
  };
  const auto backward_and_update = [](Table& table, const SharedRequest& request, const Tensor& gradient,
                                      const std::optional<Tensor>& clicks, float scale) {
    table.backward_and_update(request, {gradient, clicks.value_or(Tensor()), scale});
  };
  const auto report = [](Table& table) {
    table.cache().flush_and_trim();
    return table.report();
  };
  const auto dump = [](Table& table) {
    const auto [description, rows] = dump_table(table);
    const Tensor bytes = at::empty({std::ssize(rows)}, at::kByte);
    std::copy(rows.begin(), rows.end(), static_cast<char*>(bytes.data_ptr()));
    return std::pair(description.dump(), bytes);
  };
  const auto restore = [](Table& table, const std::string& description, const Tensor& rows) {
    const Tensor bytes = rows.to(at::kCPU).contiguous();
    restore_table(table, parse_json(description),
                  {static_cast<const char*>(bytes.data_ptr()), bytes.nbytes()});
  };
  py::class_<Table>(module, "Table")
      .def(py::init(make), "options"_a, "device"_a, "world"_a)
      .def_property_readonly("options",
                             [](Table& table) { return OptionVisitor::write(table.options()).dump(); })
      .def_property_readonly("device", [](Table& table) { return table.device().str(); })
      .def_property_readonly("columns", &Table::columns)
      .def_property_readonly("ranks", [](Table& table) { return table.world().size(); })
      .def("prepare", prepare, "examples"_a, "keys"_a, "offsets"_a, WithoutGil())
      .def("route", &Table::route, "requests"_a, WithoutGil())
      .def(
          "enqueue", [](Table& table, const LookupRequests& all) { table.cache().enqueue(all); },
          "requests"_a, WithoutGil())
      .def("clear_queue", [](Table& table) { table.cache().clear_queue(); })
      .def("look_up", &Table::look_up, "request"_a, "training"_a, WithoutGil())
      .def("backward_and_update", backward_and_update, "request"_a, "gradient"_a, "clicks"_a, "scale"_a,
           WithoutGil())
      .def("shrink", &Table::shrink, WithoutGil())
      .def("report", report, WithoutGil())
      .def("rows", &read_rows, "slot"_a, WithoutGil())
      .def("assign", &assign_rows, "slot"_a, "keys"_a, "values"_a, WithoutGil())
      .def(
          "save", [](Table& table, const Path& folder) { save_table(table, {folder}); }, "folder"_a,
          WithoutGil())
      .def(
          "load", [](Table& table, const Path& folder) { load_table(table, folder); }, "folder"_a,
          WithoutGil())
      .def(
          "export",
          [](Table& table, const std::string& kind, const Path& folder) {
            return export_table(table, kind, {folder});
          },
          "kind"_a, "folder"_a, WithoutGil())
      .def("dump", dump, WithoutGil())
      .def("restore", restore, "description"_a, "rows"_a, WithoutGil());
}

Array<int64_t> category_keys(const Array<uint8_t>& text, const Array<int64_t>& offsets) {
  const std::span<const int64_t> bounds = span_of(offsets);
  require(!bounds.empty() && bounds.front() >= 0 && bounds.back() <= text.size() &&
              std::is_sorted(bounds.begin(), bounds.end()),
          "The offsets do not fit the text.");
  Array<int64_t> keys(std::ssize(bounds) - 1);
  int64_t* const key = keys.mutable_data();
  const auto* const letters = reinterpret_cast<const char*>(text.data());
  {
    const py::gil_scoped_release without_gil;
    for (size_t i = 0; i + 1 < bounds.size(); ++i) {
      key[i] = static_cast<int64_t>(category_key({letters + bounds[i], letters + bounds[i + 1]}));
    }
  }
  return keys;
}

Examples from_columns(const Array<float>& labels, const Array<float>& numbers,
                      const std::vector<std::pair<Array<int64_t>, Array<int64_t>>>& slots) {
  std::vector<KeyColumn> columns;
  columns.reserve(slots.size());
  for (const auto& [keys, offsets] : slots) columns.push_back({span_of(keys), span_of(offsets)});
  const py::gil_scoped_release without_gil;
  return examples_from_columns(span_of(labels), span_of(numbers), columns);
}

std::pair<py::bytes, Array<int64_t>> to_bytes(const Examples& examples) {
  const SerializedExamples serialized = serialize(examples);
  return {py::bytes(serialized.bytes),
          Array<int64_t>(std::ssize(serialized.offsets), serialized.offsets.data())};
}

void bind_data(py::module_& module) {
  module.def("category_keys", &category_keys, "text"_a, "offsets"_a);
  module.def("crc32_combine", &crc32_combine, "first"_a, "second"_a, "second_size"_a);
  const auto exchange = [](const Examples& own, const std::vector<int64_t>& sizes, int64_t first_row,
                           const World& world) {
    return exchange_blocks(own, sizes, first_row, world.all());
  };
  py::class_<Examples, std::shared_ptr<Examples>>(module, "Examples")
      .def(py::init(&from_columns), "labels"_a, "numbers"_a, "slots"_a)
      .def("serialize", &to_bytes)
      .def_static("deserialize", &deserialize, "data"_a, "slots"_a, "numerics"_a)
      .def("exchange", exchange, "sizes"_a, "first_row"_a, "world"_a, WithoutGil())
      .def_readwrite("day", &Examples::day)
      .def_readwrite("first", &Examples::first)
      .def_property("all_examples", &Examples::all_examples,
                    [](Examples& shard, int64_t all) { shard.on_other_ranks = all - shard.size(); })
      .def_readonly("labels", &Examples::labels)
      .def_readonly("numbers", &Examples::dense_features)
      .def_readonly("keys", &Examples::keys)
      .def_readonly("offsets", &Examples::offsets);

  using Names = std::vector<std::string>;
  const auto make = [](const std::string& format, const Names& columns, const std::string& label,
                       const Names& categories, const std::vector<std::pair<std::string, int64_t>>& numeric,
                       bool needs_label, bool refuses_others) {
    return TextParser({format, columns, label, categories, numeric, needs_label, refuses_others});
  };
  py::class_<TextParser>(module, "TextParser")
      .def(py::init(make), "format"_a, "columns"_a, "label"_a, "categories"_a, "numeric"_a, "needs_label"_a,
           "refuses_others"_a)
      .def("parse", &TextParser::parse, "text"_a, "file"_a, "first_line"_a, WithoutGil());
}

void bind_trainer(py::module_& module) {
  const auto make = [](const std::string& options, const std::string& device, const World& world) {
    return std::make_unique<ClickTrainer>(parse_options<ClickOptions>(options), at::Device(device), world);
  };
  const auto save = [](ClickTrainer& trainer, const std::string& kind, const Path& folder,
                       const std::vector<Path>& obsolete, const std::map<std::string, std::string>& texts) {
    Destination destination{folder, obsolete};
    for (const auto& [name, text] : texts) destination.files.push_back({name, {}, text});
    trainer.save(kind, destination);
  };
  const auto parameters = [](const ClickTrainer& trainer) {
    NamedTensors views = trainer.model().parameters();
    for (auto& [name, view] : views) view = view.detach();
    return views;
  };
  py::class_<ClickObserver>(module, "ClickObserver")
      .def(py::init())
      .def_readwrite("wants_stop", &ClickObserver::wants_stop)
      .def_readwrite("log", &ClickObserver::log)
      .def_readwrite("evaluate", &ClickObserver::evaluate)
      .def_readwrite("save", &ClickObserver::save)
      .def_readwrite("export_rows", &ClickObserver::export_rows);
  py::class_<ClickTrainer>(module, "ClickTrainer")
      .def(py::init(make), "options"_a, "device"_a, "world"_a)
      .def_property_readonly("table", &ClickTrainer::table)
      .def_property_readonly("step", &ClickTrainer::step)
      .def("parameters", parameters)
      .def("totals", &ClickTrainer::totals)
      .def("rewind", &ClickTrainer::rewind)
      .def("train", &ClickTrainer::train, "dataset"_a, "observer"_a, WithoutGil())
      .def("evaluate", &ClickTrainer::evaluate, "dataset"_a, WithoutGil())
      .def("predict", &ClickTrainer::predict, "dataset"_a, "take"_a, WithoutGil())
      .def("save", save, "kind"_a, "folder"_a, "obsolete"_a, "texts"_a, WithoutGil())
      .def("load", &ClickTrainer::load, "folder"_a, "resumes"_a, WithoutGil());
}

}  // namespace

PYBIND11_MODULE(_sparse, module) {
  // That module registers the Error and World types, which this one uses.
  py::module_::import("burnish._engine");
  module.def("has_disk_tier", &has_disk_tier);

  module.def("check_options",
             [](const std::string& options) { parse_options<ClickOptions>(options).check(); });
  bind_table(module);
  bind_data(module);
  bind_trainer(module);
}

}  // namespace burnish::sparse
