// Every small schedule gives each tile once, and the splits of every small main loop give each step once.
#include "base/schedule.h"

#include <set>
#include <tuple>
#include <vector>

#include "check.h"

using namespace fmha;

void check_schedule(const Schedule& schedule) {
  std::set<std::tuple<int, int, int>> seen;
  std::vector<int> taken(schedule.heads * schedule.batches);
  for (int index = 0; index < schedule.size(); ++index) {
    const WorkTile work = schedule.at(index);
    CHECK(Span{0, schedule.tiles}.contains(work.tile));
    CHECK(Span{0, schedule.heads}.contains(work.head) && Span{0, schedule.batches}.contains(work.batch));
    CHECK(seen.insert({work.tile, work.head, work.batch}).second);
    const int rank = taken[work.batch * schedule.heads + work.head]++;
    CHECK(work.tile == (schedule.last_tile_first ? schedule.tiles - 1 - rank : rank));
  }
  CHECK(!schedule.at(schedule.size()).exists() && !schedule.at(schedule.size() + 131).exists());
}

void check_mainloop(Mainloop mainloop, int splits) {
  const Span blocks = mainloop.blocks;
  const int gqa_heads = mainloop.gqa_heads;
  std::set<std::pair<int, int>> seen;
  for (int split = 0; split < splits; ++split) {
    for (MainloopState state = mainloop.start(split, splits); state.steps_left > 0; mainloop.advance(state)) {
      CHECK(blocks.contains(state.position) && Span{0, gqa_heads}.contains(state.gqa_head));
      CHECK(seen.insert({state.position, state.gqa_head}).second);
    }
  }
  CHECK(int(seen.size()) == blocks.size() * gqa_heads);
}

int main() {
  for (int tiles = 1; tiles <= 5; ++tiles)
    for (int heads = 1; heads <= 4; ++heads)
      for (int batches = 1; batches <= 4; ++batches)
        for (int section = 1; section <= 17; ++section)
          for (int closing = 1; closing <= 17; ++closing)
            for (const bool last_first : {false, true})
              check_schedule({tiles, heads, batches, section, closing, last_first});
  for (int begin = 0; begin <= 3; ++begin)
    for (int end = 0; end <= 9; ++end)
      for (int gqa_heads = 1; gqa_heads <= 5; ++gqa_heads)
        for (int splits = 1; splits <= 12; ++splits)
          for (const bool head_by_head : {false, true})
            check_mainloop({{begin, end}, gqa_heads, head_by_head}, splits);
  report();
}
