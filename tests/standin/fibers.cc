#include "fibers.h"

#include <ucontext.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <vector>

// The lanes of one warp take turns until they reach a block's barrier, and only then does the next warp
// start. So warps are always as far apart as the barriers allow, and one that is missing shows as a wrong
// result.

namespace standin {
namespace {

constexpr int kLanes = 32;
constexpr size_t kStackBytes = 256 << 10;
constexpr char kBarrier[] = "bar.sync", kExit[] = "exit";

// The compiler's own setjmp saves no signal mask, which would cost a system call at each switch.
using Jump = void* [5];

struct Copy {
  void* to;
  char data[16];
  int bytes, batch;
};

struct Fiber {
  Jump jump;
  bool started = false;
  int meetings = 0, batches = 0;
  std::vector<Copy> copies;
  std::unique_ptr<char[]> stack{new char[kStackBytes]};
};

std::vector<Fiber> fibers;
Jump scheduler;
void (*thread_body)(const void*);
const void* thread_params;
const char* warp_instruction;
alignas(16) char mailboxes[2][kMailboxBytes];

void require(bool condition, const char* fault) {
  if (condition) return;
  fprintf(stderr, "block %d, thread %d: %s\n", place.block, place.thread, fault);
  abort();
}

void stop_at(const char* instruction);

[[noreturn]] void fiber_main() {
  while (true) {
    thread_body(thread_params);
    require(fibers[place.thread].copies.empty(), "exits with a copy in flight");
    stop_at(kExit);
  }
}

[[gnu::noinline]] void resume(Jump& jump) { __builtin_longjmp(jump, 1); }

[[gnu::noinline]] void switch_to(int thread, Jump& from) {
  if (__builtin_setjmp(from)) return;
  if (thread < 0) resume(scheduler);
  place.thread = thread;
  Fiber& fiber = fibers[thread];
  if (fiber.started) resume(fiber.jump);
  fiber.started = true;
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = fiber.stack.get();
  context.uc_stack.ss_size = kStackBytes;
  makecontext(&context, fiber_main, 0);
  setcontext(&context);
}

void stop_at(const char* instruction) {
  const int thread = place.thread, lane = thread % kLanes;
  if (lane == 0) warp_instruction = instruction;
  require(instruction == warp_instruction || strcmp(instruction, warp_instruction) == 0,
          "the lanes of a warp have diverged");
  const bool warp_waits = instruction == kBarrier || instruction == kExit;
  switch_to(lane + 1 < kLanes ? thread + 1 : warp_waits ? -1 : thread - lane, fibers[thread].jump);
}

void run_block(int warps) {
  for (const char* stop = nullptr; stop != kExit;) {
    for (int i = 0; i < warps; ++i) {
      // Odd blocks go backwards, so that both orders are tried.
      switch_to((place.block % 2 ? warps - 1 - i : i) * kLanes, scheduler);
      require(i == 0 || stop == warp_instruction, "some warps exit while others wait at a barrier");
      stop = warp_instruction;
    }
  }
}

}  // namespace

Place place;

void run_grid(void (*thread)(const void*), const void* params, int blocks, int threads, int shared_bytes) {
  thread_body = thread, thread_params = params;
  fibers = std::vector<Fiber>(threads);
  // Of just this size, so that AddressSanitizer sees an access past the end.
  const std::unique_ptr<char[]> shared(new char[shared_bytes]);
  for (int block = 0; block < blocks; ++block) {
    memset(shared.get(), 0xff, shared_bytes);
    place = {0, block, blocks, shared.get()};
    run_block(threads / kLanes);
  }
}

void meet_warp(const char* instruction) {
  ++fibers[place.thread].meetings;
  stop_at(instruction);
}

void meet_block() { stop_at(kBarrier); }

// Two are enough: no lane is more than one meeting ahead.
void* mailbox() { return mailboxes[fibers[place.thread].meetings % 2]; }

void start_copy(void* to, const void* data, int bytes) {
  Fiber& fiber = fibers[place.thread];
  Copy& copy = fiber.copies.emplace_back(Copy{to, {}, bytes, fiber.batches});
  memcpy(copy.data, data, bytes);
  memset(to, 0xff, bytes);
}

void finish_copies(int pending_batches) {
  Fiber& fiber = fibers[place.thread];
  const int first_pending = ++fiber.batches - pending_batches;
  auto copy = fiber.copies.begin();
  for (; copy != fiber.copies.end() && copy->batch < first_pending; ++copy)
    memcpy(copy->to, copy->data, copy->bytes);
  fiber.copies.erase(fiber.copies.begin(), copy);
}

}  // namespace standin
