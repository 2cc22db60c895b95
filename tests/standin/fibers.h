// Runs a grid on the host: one block at a time, with a fiber for each thread.
#pragma once

#include <cstddef>

namespace standin {

struct Place {
  int thread, block, blocks;
  char* shared;
};
extern Place place;  // Of the running fiber.

void run_grid(void (*thread)(const void* params), const void* params, int blocks, int threads,
              int shared_bytes);

// Returns once every lane has called it. All must name the same instruction.
void meet_warp(const char* instruction);
void meet_block();

// For a warp's lanes to fill before their next meeting, and to read after it.
constexpr size_t kMailboxBytes = 2048;
void* mailbox();

// A copy takes effect only when its thread waits for it; until then, its destination holds NaN.
void start_copy(void* to, const void* data, int bytes);
void finish_copies(int pending_batches);

}  // namespace standin
