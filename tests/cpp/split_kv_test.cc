// Whatever the batches' lengths, each block of keys is in one split, the splits fit the grid and the scratch
// memory, and the longest split is proportional to the filled blocks.
#include "attention/params/split_kv.h"

#include <numeric>
#include <random>
#include <vector>

#include "check.h"

using namespace fmha;

void check_split(const SplitKv& split_kv, const std::vector<int>& blocks) {
  const int batches = blocks.size(), all = std::reduce(blocks.begin(), blocks.end());
  int places = 0, partials = 0;
  for (const int own : blocks) {
    const int splits = split_kv.splits_of(own, all);
    int covered = 0;
    for (int index = 0; index < splits; ++index) {
      const Span share = blocks_of_split({7, 7 + own}, index, splits);
      CHECK(share.begin == 7 + covered && !share.empty());
      CHECK(share.size() <= 2 * greatest(ceil_div(all, split_kv.partials), split_kv.fewest_blocks));
      covered += share.size();
    }
    CHECK(covered == own);
    places += splits, partials += split_kv.partials_of(splits);
  }
  CHECK(places <= split_kv.most_splits(split_kv.partials, batches) && partials <= split_kv.partials);
}

int main() {
  std::mt19937 random(0);
  for (int trial = 0; trial < 3000; ++trial) {
    std::vector<int> blocks(1 + random() % 40);
    for (int& count : blocks) count = 1 + random() % (1 << random() % (trial % 2 ? 6 : 25));
    check_split({int(2 + random() % 200), int(1 + random() % 4), nullptr}, blocks);
  }
  report();
}
