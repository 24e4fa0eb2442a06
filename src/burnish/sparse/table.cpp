#include "burnish/sparse/table.h"

#include <cfloat>

#include "burnish/sparse/sharding.h"

namespace burnish::sparse {
namespace {

Layout layout_of(const Table& table, int64_t slot) {
  require(slot >= 0 && slot < table.options().slots(), "There is no slot {}: the table has {} slots.", slot,
          table.options().slots());
  return table.options().layouts()[slot];
}

}  // namespace

Table::Table(const TableOptions& options, at::Device device, World world)
    : options_(checked(options)),
      device_(at::empty({0}, device).device()),
      world_(std::move(world)),
      operators_(operators_of(ops::choose_backend(device_, options.use_fused_kernels))),
      groups_(group_slots(options, device_)),
      cache_(options, groups_, device_, world_.ranks_on_machine()) {
  for (const Layout& layout : options.layouts()) columns_ += layout.values();
}

std::shared_ptr<LookupRequest> Table::prepare(const SparseFeatures& batch) const {
  return std::make_shared<LookupRequest>(make_request(batch, groups_, options_, device_));
}

void Table::route(const LookupRequests& requests) const {
  route_requests(requests, groups_, world_.all());
}

Tensor Table::look_up(const std::shared_ptr<LookupRequest>& request, bool training) {
  const WorkingSet copy = training ? WorkingSet() : cache_.peek(request);
  const WorkingSet& working_set = training ? cache_.acquire(request) : copy;
  Tensor output = at::empty({request->examples, columns_}, at::device(device_).dtype(at::kFloat));
  for (size_t group = 0; group < groups_.size(); ++group) {
    const LookupRequest::Part& part = request->parts[group];
    Tensor values = values_of(working_set.parts[group].rows, groups_[group].layout);
    Tensor row_indices = working_set.parts[group].row_indices[working_set.index_of(*request)];
    if (world_.size() > 1) {
      values = send_values(part.route, values, row_indices, operators_, world_.all());
      row_indices = part.route.row_indices;
    }
    operators_.pool(part.bags, values, row_indices, output);
  }
  return output;
}

void Table::backward_and_update(const std::shared_ptr<LookupRequest>& request,
                                const PooledGradient& grad_output) {
  require(grad_output.gradient.sizes() == at::IntArrayRef{request->examples, columns_},
          "The gradient must be [{}, {}], but is {}.", request->examples, columns_,
          grad_output.gradient.sizes());
  PooledGradient on_device{grad_output.gradient.to(device_, at::kFloat).contiguous(), {}, grad_output.scale};
  if (grad_output.clicks.defined()) {
    require(grad_output.clicks.numel() == request->examples, "There are {} examples, but {} clicks.",
            request->examples, grad_output.clicks.numel());
    on_device.clicks = grad_output.clicks.to(device_, at::kFloat).flatten().contiguous();
  }
  const WorkingSet& working_set = cache_.acquire_for_update(request);
  OptimizerArgs args = options_.optimizer_args();
  args.step = static_cast<uint32_t>(++steps_);
  export_state_.loaded_id.clear();
  for (size_t group = 0; group < groups_.size(); ++group) {
    const LookupRequest::Part& part = request->parts[group];
    const UpdateTarget target{args, groups_[group].layout, working_set.parts[group].rows,
                              working_set.parts[group].row_indices[working_set.index_of(*request)]};
    if (world_.size() == 1) {
      operators_.backward_and_update(target, part.bags, on_device);
    } else {
      const Tensor sums = operators_.merge_gradients(part.bags, on_device);
      operators_.update(target, send_sums(part.route, sums, part.local_keys.numel(), world_.all()));
    }
  }
}

int64_t Table::shrink() {
  constexpr std::string_view operation = "shrinking a table";
  const OptimizerArgs args = options_.optimizer_args();
  int64_t deleted = 0;
  export_state_.loaded_id.clear();
  world_.run_synchronized(operation, [&] {
    cache_.flush_and_invalidate().visit([&](float* row) {
      RowHeader& header = header_of(row);
      header.show *= options_.show_click_decay;
      header.click *= options_.show_click_decay;
      if (args.score(header.show, header.click) >= options_.delete_threshold &&
          header.unseen_days <= options_.delete_after_unseen_days) {
        ++header.unseen_days;
        return Store::RowChange::changed;
      }
      ++deleted;
      if (header.is(RowHeader::exported)) export_state_.deleted.push_back(tombstone_of(header));
      return Store::RowChange::deleted;
    });
    cache_.flush_and_trim();
  });
  return world_.all().reduce<int64_t>({deleted}, operation, Reduction::sum).front();
}

Metrics Table::report() const {
  const CacheStats own = cache_.stats();
  const std::vector<int64_t> all = world_.all().reduce<int64_t>(
      {own.on_device, own.needed, own.reused, own.store.rows, own.store.in_ram, own.store.bytes_in_ram,
       own.store.requested, own.store.found_in_ram, own.store.found_on_disk},
      "counting a table's rows", Reduction::sum);
  const CacheStats total{all[0], all[1], all[2], {all[3], all[4], all[5], all[6], all[7], all[8]}};
  const Store::Stats& store = total.store;
  const auto rate = [](int64_t hits, int64_t tries) {
    return static_cast<double>(hits) / static_cast<double>(std::max<int64_t>(tries, 1));
  };
  return {{"table_rows", store.rows},
          {"device_rows", total.on_device},
          {"ram_rows", store.in_ram},
          {"disk_rows", store.rows - store.in_ram},
          {"ram_bytes", store.bytes_in_ram},
          {"device_hit_rate", rate(total.reused, total.needed)},
          {"ram_hit_rate", rate(store.found_in_ram, store.requested)},
          {"disk_hit_rate", rate(store.found_on_disk, store.requested - store.found_in_ram)},
          {"disk_reads", store.found_on_disk}};
}

NamedTensors read_rows(Table& table, int64_t slot) {
  const Layout layout = layout_of(table, slot);
  std::vector<int64_t> keys;
  std::vector<float> values;
  std::vector<float> shown;
  std::vector<float> clicked;
  std::vector<uint8_t> admitted;
  table.cache().flush_and_trim().visit(slot, [&](float* row) {
    const RowHeader& header = header_of(row);
    keys.push_back(static_cast<int64_t>(header.key()));
    values.insert(values.end(), row + layout.values_at,
                  row + layout.values_at + layout.stored_values(header));
    values.resize(keys.size() * layout.values());
    shown.push_back(header.show);
    clicked.push_back(header.click);
    admitted.push_back(header.is(RowHeader::admitted) ? 1 : 0);
    return Store::RowChange::unchanged;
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

  Store& store = table.cache().flush_and_invalidate();
  const Tensor rows = at::empty({count, layout.size}, at::kInt);
  store.fetch(slot, {first, first + count}, nullptr, nullptr, words_of(rows));
  values_of(rows, layout).copy_(values.detach());
  for (int64_t i = 0; i < count; ++i) {
    if (owner_of(slot, first[i], table.world().size()) != table.world().rank()) continue;
    RowHeader& header = header_of(words_of(rows) + i * layout.size);
    header.flags |= RowHeader::admitted | RowHeader::changed;
    header.delta_score = std::max({header.delta_score, table.options().delta_threshold, FLT_MIN});
  }
  store.put(slot, {words_of(rows), static_cast<size_t>(rows.numel())}, nullptr);
  table.export_state().loaded_id.clear();
  table.cache().flush_and_trim();
}

}  // namespace burnish::sparse
