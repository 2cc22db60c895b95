// Every small schedule gives each tile once, and the parts of every small walk give each step once.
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

void check_walk(Route route, int splits) {
  const Span blocks = route.blocks;
  const int members = route.members;
  std::set<std::pair<int, int>> seen;
  for (int part = 0; part < splits; ++part) {
    for (Walk walk = route.share(part, splits); walk.steps_left > 0; route.advance(walk)) {
      CHECK(blocks.contains(walk.position) && Span{0, members}.contains(walk.member));
      CHECK(seen.insert({walk.position, walk.member}).second);
    }
  }
  CHECK(int(seen.size()) == blocks.size() * members);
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
      for (int members = 1; members <= 5; ++members)
        for (int splits = 1; splits <= 12; ++splits)
          for (const bool head_by_head : {false, true})
            check_walk({{begin, end}, members, head_by_head}, splits);
  report();
}
