#include "burnish/sparse/contents.h"

#include "burnish/sparse/exchange.h"

namespace burnish::sparse {
namespace {

Layout layout_of(const Table& table, int64_t slot) {
  require(slot >= 0 && slot < table.options().slots(), "There is no slot {}: the table has {}.", slot,
          table.options().slots());
  return table.options().layouts()[slot];
}

}  // namespace

NamedTensors read_rows(Table& table, int64_t slot) {
  const Layout layout = layout_of(table, slot);
  std::vector<int64_t> keys;
  std::vector<float> values;
  std::vector<float> shown;
  std::vector<float> clicked;
  std::vector<uint8_t> admitted;
  table.tiers().settle().visit(slot, [&](float* row) {
    const RowHeader& header = header_of(row);
    keys.push_back(static_cast<int64_t>(header.key()));
    values.insert(values.end(), row + layout.values_at, row + layout.values_at + layout.values_kept(header));
    values.resize(keys.size() * layout.values());
    shown.push_back(header.show);
    clicked.push_back(header.click);
    admitted.push_back(header.is(RowHeader::admitted) ? 1 : 0);
    return Store::Fate::same;
  });
  NamedTensors rows{{"keys", to_tensor(keys)},
                    {"values", to_tensor(values).view({std::ssize(keys), layout.values()})},
                    {"shows", to_tensor(shown)},
                    {"clicks", to_tensor(clicked)},
                    {"admitted", to_tensor(admitted).to(at::kBool)}};
  const Tensor order = rows["keys"].argsort();
  for (auto& [name, tensor] : rows) tensor = tensor.index_select(0, order);
  return rows;
}

void assign_rows(Table& table, int64_t slot, const Tensor& keys, const Tensor& values) {
  const Layout layout = layout_of(table, slot);
  const int64_t count = keys.numel();
  require(keys.dim() == 1 && keys.scalar_type() == at::kLong &&
              values.sizes() == at::IntArrayRef{count, layout.values()},
          "Slot {} takes a vector of int64 keys and [keys, {}] values, but these are {} {} and {}.", slot,
          layout.values(), c10::toString(keys.scalar_type()), keys.sizes(), values.sizes());
  const Tensor host_keys = keys.cpu().contiguous();
  require(cpu_operators.deduplicate(host_keys, {0, count}, 1).keys.numel() == count, "A key is given twice.");
  const auto* const first = reinterpret_cast<const uint64_t*>(data_of<int64_t>(host_keys));

  Store& store = table.tiers().vacate();
  const Tensor rows = at::empty({count, layout.size}, at::kInt);
  store.fetch(slot, {first, first + count}, nullptr, nullptr, words_of(rows));
  values_of(rows, layout).copy_(values.detach());
  for (int64_t i = 0; i < count; ++i) {
    if (owner_of(slot, first[i], table.world().size()) != table.world().rank()) continue;
    RowHeader& header = header_of(words_of(rows) + i * layout.size);
    header.flags |= RowHeader::admitted | RowHeader::changed;
    header.delta_score = std::max(header.delta_score, table.options().delta_threshold);
  }
  store.put(slot, {words_of(rows), static_cast<size_t>(rows.numel())}, nullptr);
  table.lineage().followed.clear();
  table.tiers().settle();
}

}  // namespace burnish::sparse
