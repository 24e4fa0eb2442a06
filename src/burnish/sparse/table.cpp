#include "burnish/sparse/table.h"

#include "burnish/sparse/exchange.h"

namespace burnish::sparse {

Table::Table(const TableOptions& options, at::Device device, World world)
    : options_(checked(options)),
      device_(at::empty({0}, device).device()),
      world_(std::move(world)),
      operators_(operators_of(ops::choose_backend(device_, options.use_fused_kernels))),
      groups_(group_slots(options, device_)),
      tiers_(options, groups_, device_, world_.ranks_on_machine()) {
  for (const Layout& layout : options.layouts()) columns_ += layout.values();
}

std::shared_ptr<Request> Table::prepare(const Keys& batch) const {
  return std::make_shared<Request>(make_request(batch, groups_, options_, device_));
}

void Table::route(const Requests& requests) const {
  route_requests(requests, groups_, world_.all());
}

Tensor Table::look_up(const std::shared_ptr<Request>& request, bool training) {
  const Pass peeked = training ? Pass() : tiers_.peek(request);
  const Pass& pass = training ? tiers_.open(request) : peeked;
  Tensor output = at::empty({request->examples, columns_}, at::device(device_).dtype(at::kFloat));
  for (size_t group = 0; group < groups_.size(); ++group) {
    const Request::Part& part = request->parts[group];
    Tensor values = values_of(pass.parts[group].rows, groups_[group].layout);
    Tensor places = pass.parts[group].places[pass.number_of(*request)];
    if (world_.size() > 1) {
      values = values.index_select(0, places.index_select(0, part.route.index));
      values = send_values(part.route, values, world_.all());
      places = part.route.places;
    }
    operators_.pool(part.bags, values, places, output);
  }
  return output;
}

void Table::learn(const std::shared_ptr<Request>& request, const Feedback& feedback) {
  require(feedback.gradient.sizes() == at::IntArrayRef{request->examples, columns_},
          "The gradient must be [{}, {}], but is {}.", request->examples, columns_,
          feedback.gradient.sizes());
  Feedback on_device{feedback.gradient.to(device_, at::kFloat).contiguous(), {}, feedback.scale};
  if (feedback.clicks.defined()) {
    require(feedback.clicks.numel() == request->examples, "There are {} examples, but {} clicks.",
            request->examples, feedback.clicks.numel());
    on_device.clicks = feedback.clicks.to(device_, at::kFloat).flatten().contiguous();
  }
  const Pass& pass = tiers_.open_to_change(request);
  Rule rule = options_.rule();
  rule.step = static_cast<uint32_t>(++steps_);
  lineage_.followed.clear();
  for (size_t group = 0; group < groups_.size(); ++group) {
    const Request::Part& part = request->parts[group];
    const Target target{rule, groups_[group].layout, pass.parts[group].rows,
                        pass.parts[group].places[pass.number_of(*request)]};
    if (world_.size() == 1) {
      operators_.learn(target, part.bags, on_device);
    } else {
      const Tensor sums = operators_.merge(part.bags, on_device);
      operators_.update(target, send_sums(part.route, sums, part.wanted.numel(), world_.all()));
    }
  }
}

int64_t Table::shrink() {
  constexpr std::string_view operation = "shrinking a table";
  const Rule rule = options_.rule();
  int64_t deleted = 0;
  lineage_.followed.clear();
  world_.together(operation, [&] {
    tiers_.vacate().visit([&](float* row) {
      RowHeader& header = header_of(row);
      header.show *= options_.show_click_decay;
      header.click *= options_.show_click_decay;
      if (rule.score(header.show, header.click) >= options_.delete_threshold &&
          header.unseen_days <= options_.delete_after_unseen_days) {
        ++header.unseen_days;
        return Store::Fate::changed;
      }
      ++deleted;
      if (header.is(RowHeader::exported)) lineage_.deleted.push_back(tombstone_of(header));
      return Store::Fate::deleted;
    });
    tiers_.settle();
  });
  return world_.all().reduce<int64_t>({deleted}, operation, Reduction::sum).front();
}

Metrics Table::report() const {
  const Census own = tiers_.census();
  const std::vector<int64_t> all = world_.all().reduce<int64_t>(
      {own.on_device, own.needed, own.carried, own.store.rows, own.store.in_ram, own.store.bytes_in_ram,
       own.store.asked, own.store.found_in_ram, own.store.found_on_disk},
      "counting a table's rows", Reduction::sum);
  const Census total{all[0], all[1], all[2], {all[3], all[4], all[5], all[6], all[7], all[8]}};
  const Store::Tally& store = total.store;
  const auto rate = [](int64_t hits, int64_t tries) {
    return static_cast<double>(hits) / static_cast<double>(std::max<int64_t>(tries, 1));
  };
  return {{"table_rows", store.rows},
          {"device_rows", total.on_device},
          {"ram_rows", store.in_ram},
          {"disk_rows", store.rows - store.in_ram},
          {"ram_bytes", store.bytes_in_ram},
          {"device_hit_rate", rate(total.carried, total.needed)},
          {"ram_hit_rate", rate(store.found_in_ram, store.asked)},
          {"disk_hit_rate", rate(store.found_on_disk, store.asked - store.found_in_ram)},
          {"disk_reads", store.found_on_disk}};
}

}  // namespace burnish::sparse
