// Checks every load and store of a kernel: bounds, alignment, and races on shared memory.
//
// Kernels are compiled with -fsanitize=thread,alignment, which makes the compiler call a hook
// before each access. The hooks here stand in for the sanitizers' own runtime.
#include <vector>

#include "emulator.h"

namespace sensorserve::cuda {
alignas(16) unsigned char shared_memory[emulator::kMostSharedBytes];
}

namespace emulator {
namespace {

using sensorserve::cuda::shared_memory;

struct Region {
  uintptr_t begin;
  size_t bytes;
  bool writable;
};
std::vector<Region> regions;

// Who last wrote and read two bytes of shared memory.
struct History {
  int write_epoch, read_epoch;
  short writer, reader;
  bool many_readers;
};
History history[kMostSharedBytes / 2];
size_t shared_in_use;

void check_shared(size_t offset, size_t bytes, bool write) {
  const char* verb = write ? "write" : "read";
  if (offset + bytes > shared_in_use) {
    fault("out-of-bounds %s at byte %zu of %zu of shared memory", verb, offset, shared_in_use);
  }
  for (size_t i = offset / 2; i < (offset + bytes + 1) / 2; ++i) {
    History& h = history[i];
    const bool written = h.write_epoch == epoch && h.writer != running;
    const bool read = h.read_epoch == epoch && (h.many_readers || h.reader != running);
    if (written || (write && read)) {
      fault("missing barrier: this %s of shared byte %zu races with another thread's %s", verb,
            2 * i, written ? "write" : "read");
    }
    if (write) {
      h.write_epoch = epoch;
      h.writer = running;
    } else {
      h.many_readers = read;
      h.read_epoch = epoch;
      h.reader = running;
    }
  }
}

// It is inlined into a hook, whose return address then names the instruction.
inline __attribute__((always_inline)) void check(const void* pointer, size_t bytes, bool write) {
  const auto address = reinterpret_cast<uintptr_t>(pointer);
  if (running < 0 || on_own_stack(address)) return;
  const size_t offset = address - reinterpret_cast<uintptr_t>(shared_memory);
  if (offset < sizeof shared_memory) {
    note_banks(__builtin_return_address(0), offset, bytes);
    return check_shared(offset, bytes, write);
  }
  for (const Region& region : regions) {
    const bool inside = address >= region.begin && address + bytes <= region.begin + region.bytes;
    if (inside && (region.writable || !write)) return;
  }
  fault("out-of-bounds %s of %zu bytes of global memory", write ? "write" : "read", bytes);
}

}  // namespace

void allow(const void* begin, size_t bytes, bool writable) {
  regions.push_back({reinterpret_cast<uintptr_t>(begin), bytes, writable});
}

void forget_allowed() { regions.clear(); }

void start_block(size_t shared_bytes) {
  shared_in_use = shared_bytes;
  std::memset(shared_memory, 0xff, shared_bytes);  // NaN in every floating-point type.
}

}  // namespace emulator

extern "C" {

#define HOOKS(prefix, bytes)                                              \
  void prefix##read##bytes(void* p) { emulator::check(p, bytes, false); } \
  void prefix##write##bytes(void* p) { emulator::check(p, bytes, true); }
#define BOTH_HOOKS(bytes) HOOKS(__tsan_, bytes) HOOKS(__tsan_unaligned_, bytes)
BOTH_HOOKS(1);
BOTH_HOOKS(2);
BOTH_HOOKS(4);
BOTH_HOOKS(8);
BOTH_HOOKS(16);

void __tsan_read_range(void* p, size_t bytes) { emulator::check(p, bytes, false); }
void __tsan_write_range(void* p, size_t bytes) { emulator::check(p, bytes, true); }
// Host code in a .cu file counts references with this.
int __tsan_atomic32_fetch_add(int* p, int n, int) { return __sync_fetch_and_add(p, n); }
void __tsan_init() {}
void __tsan_func_entry(void*) {}
void __tsan_func_exit() {}
void __tsan_vptr_update(void*, void*) {}
void __tsan_vptr_read(void*) {}

void __ubsan_handle_type_mismatch_v1(void*, void* address) {
  if (emulator::running >= 0) emulator::fault("misaligned access at %p", address);
}
}
