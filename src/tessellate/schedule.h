// Scheduling: how long a loop's operations keep a core's units busy, and the order to issue them
// in.
#pragma once

#include <string>
#include <vector>

#include "arch/machine.h"

namespace smalti::tessellate {

/// How long each unit is busy, in cycles of the whole core.
class Loads {
 public:
  /// `cycles` on one port of the unit.
  void add(const Machine& machine, const std::string& unit, double cycles);
  /// `count` issues of an entry.
  void add(const Machine& machine, const Instruction& entry, double count);
  void add(const Loads& other, double times);

  double of(const std::string& unit) const;
  double longest() const;
  /// Between the longest and the sum, for units that overlap imperfectly. The higher the power, the
  /// better they do.
  double blended(double power) const;
  const std::vector<UnitUse>& units() const { return units_; }

 private:
  double& at(const std::string& unit);

  std::vector<UnitUse> units_;
};

/// One instruction of a loop's body, with the loads of whatever it is the first to use.
struct Operation {
  Loads loads;
  double latency = 0;
  int sum = 0;              ///< Those that add to one sum run in order.
  int file = 0;             ///< The register file of its values.
  std::vector<int> values;  ///< What it reads. Each holds a register from first use to last.
  int temporaries = 0;
};

/// The most registers of a file that the values hold at once, in that order of the operations.
int registers_needed(const std::vector<Operation>& body, const std::vector<int>& order, int file);

/// An order in which each operation starts as soon as its units and its sum allow. The values stay
/// within `registers` of each file, as they must in the order given.
std::vector<int> schedule(const std::vector<Operation>& body, const std::vector<int>& registers);

}  // namespace smalti::tessellate
