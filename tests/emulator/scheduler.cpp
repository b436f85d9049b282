// Runs a grid one block at a time. Each thread is a fiber that runs until it meets a barrier or a
// shuffle, so one thread always gets as far ahead of the next as the kernel lets it.
#undef _FORTIFY_SOURCE  // It forbids a jump to another stack.
#include <setjmp.h>
#include <ucontext.h>

#include <cstdarg>
#include <cstdio>
#include <utility>

#include "emulator.h"

dim3 gridDim, blockDim;

namespace emulator {

int running = -1;
int epoch = 0;

namespace {

constexpr int kWarp = 32;
enum class State { ready, at_barrier, at_shuffle, done };

struct Fiber {
  jmp_buf start, resume;
  bool created, fresh;
  State state;
  int line;  // Of the barrier it waits at.
  int distance, shuffles;
  uint64_t offered, received;
  alignas(64) char stack[64 * 1024];
};

Fiber fibers[kMaxThreads];
jmp_buf scheduler;
const Call* current_call;
unsigned current_block;
int threads;
char first_fault[400];

void pause(State state) {
  Fiber& fiber = fibers[running];
  fiber.state = state;
  if (_setjmp(fiber.resume) == 0) _longjmp(scheduler, 1);
}

void fiber_main() {
  _setjmp(fibers[running].start);
  current_call->run(current_call->closure);
  pause(State::done);
}

// Runs a fiber until it pauses. A ucontext only gives it its stack, since switching to one costs a
// system call.
void resume(Fiber& fiber) {
  if (_setjmp(scheduler) != 0) return;
  const bool fresh = std::exchange(fiber.fresh, false);
  if (std::exchange(fiber.created, true)) _longjmp(fresh ? fiber.start : fiber.resume, 1);
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {fiber.stack, 0, sizeof fiber.stack};
  makecontext(&context, fiber_main, 0);
  setcontext(&context);
}

// Completes the shuffle of every warp whose lanes have all arrived.
bool release_shuffles() {
  bool released = false;
  for (Fiber* warp = fibers; warp + kWarp <= fibers + threads; warp += kWarp) {
    int waiting = 0;
    for (int lane = 0; lane < kWarp; ++lane) waiting += warp[lane].state == State::at_shuffle;
    if (waiting < kWarp) continue;
    for (int lane = 0; lane < kWarp; ++lane) {
      warp[lane].received = warp[lane ^ warp[lane].distance].offered;
      warp[lane].state = State::ready;
    }
    released = true;
  }
  return released;
}

std::string run_block(bool reverse) {
  for (int t = 0; t < threads; ++t) {
    fibers[t].fresh = true;
    fibers[t].shuffles = 0;
    fibers[t].state = State::ready;
  }
  for (;;) {
    for (int i = 0; i < threads; ++i) {
      const int t = reverse ? threads - 1 - i : i;
      if (fibers[t].state != State::ready) continue;
      running = t;
      resume(fibers[t]);
      running = -1;
      if (first_fault[0]) return first_fault;
    }
    if (release_shuffles()) continue;
    for (int t = 0; t < threads; ++t) {
      const Fiber &fiber = fibers[t], &first = fibers[0];
      if (fiber.state == State::at_shuffle) return "some lanes of a warp skip a shuffle";
      if (fiber.state != first.state || (fiber.state != State::done && fiber.line != first.line)) {
        return "some threads of a block skip a barrier";
      }
    }
    ++epoch;
    if (fibers[0].state == State::done) return "";
    for (int t = 0; t < threads; ++t) fibers[t].state = State::ready;
  }
}

}  // namespace

std::string run_grid(const cudaLaunchConfig_t& config, const Call& call, bool reverse) {
  gridDim = config.gridDim;
  blockDim = config.blockDim;
  threads = blockDim.x;
  current_call = &call;
  first_fault[0] = 0;
  ++epoch;
  allow(call.closure, call.closure_bytes, false);
  allow(&gridDim, sizeof gridDim, false);
  allow(&blockDim, sizeof blockDim, false);
  for (unsigned i = 0; i < gridDim.x; ++i) {
    current_block = reverse ? gridDim.x - 1 - i : i;
    start_block(config.dynamicSmemBytes);
    if (std::string problem = run_block(reverse); !problem.empty()) return problem;
  }
  return "";
}

// Abandons the running thread, before the faulty access happens.
void fault(const char* format, ...) {
  const int used = snprintf(first_fault, 100, "block %u, thread %d: ", current_block, running);
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(first_fault + used, sizeof first_fault - used, format, arguments);
  va_end(arguments);
  pause(State::done);
  __builtin_unreachable();
}

bool on_own_stack(uintptr_t address) {
  return address - reinterpret_cast<uintptr_t>(fibers[running].stack) < sizeof(Fiber::stack);
}

int shuffles_so_far() { return fibers[running].shuffles; }
dim3 thread_index() { return dim3(running, 0, 0); }
dim3 block_index() { return dim3(current_block, 0, 0); }

void barrier(int line) {
  fibers[running].line = line;
  pause(State::at_barrier);
}

uint64_t shuffle_xor(unsigned mask, uint64_t value, int distance) {
  if (mask != 0xffffffffu || distance < 0 || distance >= kWarp) fault("unsupported shuffle");
  Fiber& fiber = fibers[running];
  fiber.offered = value;
  fiber.distance = distance;
  ++fiber.shuffles;
  pause(State::at_shuffle);
  return fiber.received;
}

}  // namespace emulator
