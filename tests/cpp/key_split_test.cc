// Whatever the batches' lengths, each block of keys is in one part, each part has its own place and slot, and
// the longest part follows the blocks that are filled.
#include "core/key_split.h"

#include <numeric>
#include <random>
#include <set>
#include <vector>

#include "check.h"

using namespace fmha;

void check_split(const KeySplit& split, const std::vector<int>& blocks) {
  const int batches = blocks.size(), all = std::reduce(blocks.begin(), blocks.end());
  std::vector<int> before(batches + 1), covered(batches);
  std::partial_sum(blocks.begin(), blocks.end(), before.begin() + 1);
  std::set<int> slots;
  for (int place = 0; place < batches + split.slots; ++place) {
    int batch = 0;
    for (int other = 1; other <= batches; ++other) batch += split.starts_by(place, other, before[other], all);
    CHECK(batch < batches);
    const Span own = split.slots_of({blocks[batch], before[batch], all});
    const Part part{batch, place - batch - own.begin, own};
    CHECK(part.index >= 0);
    if (!part.exists()) continue;
    CHECK(own.size() == 1 || (part.slot() < split.slots && slots.insert(part.slot()).second));
    const Span share = part.share({7, 7 + blocks[batch]});
    CHECK(share.begin == 7 + covered[batch] && !share.empty());
    CHECK(share.size() <= 2 * greatest(ceil_div(all, split.slots), split.fewest_blocks));
    covered[batch] += share.size();
  }
  CHECK(covered == blocks);
}

int main() {
  std::mt19937 random(0);
  for (int trial = 0; trial < 3000; ++trial) {
    std::vector<int> blocks(1 + random() % 40);
    for (int& count : blocks) count = 1 + random() % (1 << random() % (trial % 2 ? 6 : 25));
    check_split({int(2 + random() % 200), int(1 + random() % 4), nullptr, nullptr, nullptr}, blocks);
  }
  report();
}
