// A list gives back every block that went into it, in order, even when they outnumber its entries.
#include "attention/params/block_mask.h"

#include <random>
#include <vector>

#include "check.h"

using namespace fmha;

void check_list(const std::vector<Block>& blocks, int columns) {
  constexpr int kGuard = -7;
  std::vector<int> words(block_list::words(columns) + 1, kGuard);
  block_list::Writer writer{words.data()};
  for (const Block block : blocks) writer.add(block);
  writer.finish();
  CHECK(words.back() == kGuard);
  if (blocks.empty())
    CHECK(words[0] == 0 && block_list::at(words.data(), 0).index == 0 &&
          block_list::at(words.data(), 0).partial);

  size_t next = 0;
  for (int position = 0; position < words[0]; ++position) {
    const Block got = block_list::at(words.data(), position);
    CHECK(next < blocks.size() && got.index <= blocks[next].index);
    // A block that is visited needlessly must be masked cell by cell.
    const bool wanted = got.index == blocks[next].index;
    CHECK(position < block_list::kCapacity - 1 ? wanted && got.partial == blocks[next].partial : got.partial);
    next += wanted;
  }
  CHECK(next == blocks.size());
}

int main() {
  std::mt19937 random;
  for (const int count : {1, 2, 9, 510, 511, 512, 513, 514, 700, 1100, 3000})
    for (const unsigned percent : {0, 2, 50, 99, 100}) {
      std::vector<Block> blocks;
      for (int index = 0; index < count; ++index) {
        if (random() % 100 < percent) blocks.push_back({index, random() % 2 == 0});
      }
      check_list(blocks, count * 16 - 5);
    }
  report();
}
