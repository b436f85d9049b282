// Counts conflicts on the banks of shared memory.
//
// The nth visits of a warp's lanes to one instruction, between two barriers or shuffles, make one
// request. It is served 128 bytes' worth of lanes at a time. Among those, different words in one
// bank conflict.
#include <algorithm>
#include <map>
#include <tuple>
#include <utility>

#include "emulator.h"

namespace emulator {
namespace {

bool counting = false;
int conflicts = 0, counted_epoch = 0;
using Place = std::pair<const void*, int>;    // An instruction, and the shuffles so far.
std::map<std::pair<int, Place>, int> visits;  // By thread.
// The word in each bank, by place, visit and group of lanes.
std::map<std::tuple<Place, int, int>, std::map<int, size_t>> requests;

}  // namespace

void note_banks(const void* instruction, size_t offset, size_t bytes) {
  if (!counting) return;
  if (counted_epoch != epoch) visits.clear(), requests.clear(), counted_epoch = epoch;
  const int lanes = 128 / std::max<size_t>(bytes, 4);
  const Place place{instruction, shuffles_so_far()};
  auto& banks = requests[{place, visits[{running, place}]++, running / lanes}];
  for (size_t word = offset / 4; word < (offset + bytes + 3) / 4; ++word) {
    conflicts += banks.emplace(word % 32, word).first->second != word;
  }
}

}  // namespace emulator

// Returns the conflicts since the last call.
extern "C" __attribute__((visibility("default"))) int emulator_count_conflicts(int on) {
  emulator::counting = on;
  return std::exchange(emulator::conflicts, 0);
}
