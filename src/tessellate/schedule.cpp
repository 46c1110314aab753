#include "tessellate/schedule.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <set>

#include "cost/model.h"

namespace smalti::tessellate {
namespace {

/// A unit that the machine's file leaves out is as on most machines of its kind.
Unit described(const Machine& machine, const std::string& name) {
  for (const Unit& unit : machine.units) {
    if (unit.name == name) return unit;
  }
  if (machine.kind == MachineKind::Gpu)
    return {name, name == "dram" ? 1 : machine.unit_count("fma")};
  if (name == "add") return {name, machine.unit_count("fma"), "fma"};
  if (name == "issue") return {name, 6};
  return {name, name == "load" ? 2 : 1};
}

}  // namespace

double& Loads::at(const std::string& unit) {
  const auto found = std::ranges::find(units_, unit, &UnitUse::unit);
  return found != units_.end() ? found->cycles : units_.emplace_back(UnitUse{unit}).cycles;
}

void Loads::add(const Machine& machine, const std::string& unit, double cycles) {
  const Unit ports = described(machine, unit);
  if (cycles > 0) at(ports.shares.empty() ? unit : ports.shares) += cycles / ports.count;
}

void Loads::add(const Machine& machine, const Instruction& entry, double count) {
  add(machine, entry.unit, count * entry.interval);
  for (const UnitUse& use : entry.other_units) add(machine, use.unit, count * use.cycles);
  if (std::ranges::count(entry.other_units, "issue", &UnitUse::unit) == 0)
    add(machine, "issue", count);
}

void Loads::add(const Loads& other, double times) {
  for (const UnitUse& use : other.units_) at(use.unit) += times * use.cycles;
}

double Loads::of(const std::string& unit) const {
  const auto found = std::ranges::find(units_, unit, &UnitUse::unit);
  return found == units_.end() ? 0 : found->cycles;
}

double Loads::longest() const {
  return units_.empty() ? 0 : std::ranges::max(units_, {}, &UnitUse::cycles).cycles;
}

double Loads::blended(double power) const {
  double total = 0;
  for (const UnitUse& use : units_) total = cost::blend(total, use.cycles, power);
  return total;
}

int registers_needed(const std::vector<Operation>& body, const std::vector<int>& order, int file) {
  std::vector<int> uses_left;
  for (const Operation& operation : body) {
    for (const int value : operation.values) {
      uses_left.resize(std::max<size_t>(uses_left.size(), value + 1));
      ++uses_left[value];
    }
  }
  const std::vector<int> uses = uses_left;
  int live = 0;
  int most = 0;
  for (const int index : order) {
    const Operation& operation = body[index];
    if (operation.file != file) continue;
    int freed = 0;
    for (const int value : operation.values) {
      live += uses_left[value] == uses[value] ? 1 : 0;
      freed += --uses_left[value] == 0 ? 1 : 0;
    }
    // The last temporary can take the place of a value that is not needed again.
    most = std::max(most, live + std::max(operation.temporaries - std::min(freed, 1), 0));
    live -= freed;
  }
  return most;
}

std::vector<int> schedule(const std::vector<Operation>& body, const std::vector<int>& registers) {
  std::vector<int> order(body.size());
  std::iota(order.begin(), order.end(), 0);
  std::map<std::string, double> unit_is_free;
  std::map<int, double> sum_is_ready;
  double now = 0;
  const auto start_of = [&](const Operation& operation) {
    double start = std::max(now, sum_is_ready[operation.sum]);
    for (const UnitUse& use : operation.loads.units())
      start = std::max(start, unit_is_free[use.unit]);
    return start;
  };
  std::map<int, int> first_users;
  for (const int index : order) {
    for (const int value : body[index].values) first_users.try_emplace(value, index);
  }
  const auto loads_for = [&](int index, const Operation& user) {
    return std::ranges::any_of(user.values, [&](int value) { return first_users[value] == index; });
  };
  for (auto next = order.begin(); next != order.end(); ++next) {
    // An operation may go ahead of its turn if the rest, in their order, still fit the registers.
    std::set<int> passed_sums{body[*next].sum};
    std::vector<int> best = order;
    double earliest = start_of(body[*next]);
    for (auto other = next + 1; other != order.end() && earliest > now; ++other) {
      const Operation& operation = body[*other];
      if (!passed_sums.insert(operation.sum).second || start_of(operation) >= earliest) continue;
      if (std::any_of(next, other, [&](int passed) { return loads_for(passed, operation); }))
        continue;
      std::vector<int> tried = order;
      const auto place = tried.begin() + (other - order.begin());
      std::rotate(tried.begin() + (next - order.begin()), place, place + 1);
      if (registers_needed(body, tried, operation.file) > registers[operation.file]) continue;
      best = tried;
      earliest = start_of(operation);
    }
    std::ranges::copy(best, order.begin());
    now = earliest;
    sum_is_ready[body[*next].sum] = now + body[*next].latency;
    for (const UnitUse& use : body[*next].loads.units()) unit_is_free[use.unit] = now + use.cycles;
  }
  return order;
}

}  // namespace smalti::tessellate
