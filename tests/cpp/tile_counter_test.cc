// Tiles that wait for earlier ones come from the tile counter, however few they are.
#include "attention/host/plan/schedule.cc"
#include "check.h"
#include "host/devices.h"
#include "host/kernel.cc"

using namespace fmha;

const AttentionFamily fmha::kSm90Attention{}, fmha::kWarpAttention{};

int main() {
  const Device device = described_devices().at("sm_90");
  const Choice choice{.target{90, 90, device.shared_bytes_per_block, false}};
  const TiledKernel tiled{};
  for (int tiles = 1; tiles <= 300; ++tiles) {
    for (const int heads : {1, 3}) {
      for (const bool wait : {false, true}) {
        const TileGrid grid{tiles, heads, 1, TileGrid::Longest::kFirst, 1, 1 << 20, 1, wait};
        const bool draws = schedule_kernel(tiled, grid, device, choice).uses_tile_counter;
        CHECK(draws == (wait || tiles * heads > device.multiprocessors));
      }
    }
  }
  report();
}
