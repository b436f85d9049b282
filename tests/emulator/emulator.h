// What the emulator's parts share.
#pragma once

#include <cuda_runtime.h>

#include <string>

namespace emulator {

constexpr size_t kMostSharedBytes = 227 * 1024;
constexpr int kMaxThreads = 1024;

// scheduler.cpp. Returns the first fault, or nothing.
std::string run_grid(const cudaLaunchConfig_t& config, const Call& call, bool reverse);
[[noreturn]] void fault(const char* format, ...) __attribute__((format(printf, 1, 2)));
bool on_own_stack(uintptr_t address);
int shuffles_so_far();  // Of the running thread, in this block.
extern int running;     // The thread whose kernel code is running, or -1.
extern int epoch;       // Counts barriers and blocks. Only accesses in one epoch can race.

// banks.cpp
void note_banks(const void* instruction, size_t offset, size_t bytes);

// memory.cpp
void allow(const void* begin, size_t bytes, bool writable);
void forget_allowed();
void start_block(size_t shared_bytes);

}  // namespace emulator
