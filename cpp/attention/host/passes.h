// The ways to share the three gradients out among passes.
#pragma once

#include <optional>
#include <stdexcept>
#include <vector>

#include "host/kernel.h"

namespace fmha {

// No pass holds or walks more rows at once.
constexpr int kMostBackwardRows = 128;

using Ways = std::vector<std::vector<Pass>>;

struct PassOptions {
  bool may_accumulate_dq, in_splits, head_by_head, in_order;

  // The fewest products first: five, six, seven and eight. A family takes the first way that it has room for.
  Ways ways() const {
    const auto giving = [this](std::string_view gradients) {
      const auto has = [&](char name) { return gradients.find(name) != gradients.npos; };
      return Pass{has('q'),
                  has('k'),
                  has('v'),
                  in_splits && gradients != "q",
                  head_by_head && gradients != "q",
                  in_order && has('q') && has('k')};
    };
    Ways all;
    if (may_accumulate_dq) all = {{giving("qkv")}, {giving("qk"), giving("v")}};
    all.push_back({giving("q"), giving("kv")});
    all.push_back({giving("q"), giving("k"), giving("v")});
    return all;
  }
};

// `tile(pass)` gives an optional TiledPass.
template <class Tile>
std::vector<TiledPass> first_that_fits(const Ways& ways, Tile tile) {
  for (const std::vector<Pass>& way : ways) {
    std::vector<TiledPass> passes;
    for (const Pass& pass : way) {
      if (const std::optional<TiledPass> tiled = tile(pass)) passes.push_back(*tiled);
    }
    if (passes.size() == way.size()) return passes;
  }
  throw std::invalid_argument("no backward kernel fits this GPU's shared memory");
}

}  // namespace fmha
