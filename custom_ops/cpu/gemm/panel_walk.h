// The order in which tiles of registers cover C = A B, for a B in panels that is read where it lies:
// strips of panels; in a strip, blocks of K; in a block, tiles of rows.
//
// A block of B stays in the first-level cache while every tile reads it. Meanwhile the tiles share the work
// of asking for the next block, so that a product takes the longer of its reading and its arithmetic, not
// their sum.
//
// Units include this too, each with its own instruction set, so it has only types and templates.
#pragma once

#include <cstdint>

namespace pf::cpu {

// A step is one row of a panel: what one multiply-add instruction takes of K.
struct PanelWalk {
  const char* b;
  int64_t panel_bytes, step_bytes;
  int64_t rows, panels, steps;
  int64_t block_steps;
};

struct Tile {
  int64_t row, panel, step, steps;
  const char* b;      // the first panel, at `step`
  const char* ahead;  // where in the first panel to prefetch at the first step,
  int64_t advance;    // and how many bytes further with each step
};

// Calls kernel.run<rows, panels>(tile) with both as constants.
template <int kRows, int kPanels, class Kernel>
inline void run_tile(const Kernel& kernel, const Tile& tile, int64_t rows, int64_t panels) {
  if constexpr (kRows > 1) {
    if (rows < kRows) return run_tile<kRows - 1, kPanels>(kernel, tile, rows, panels);
  }
  if constexpr (kPanels > 1) {
    if (panels < kPanels) return run_tile<kRows, kPanels - 1>(kernel, tile, rows, panels);
  }
  kernel.template run<kRows, kPanels>(tile);
}

// Tiles are at most kRows by kPanels, and of even heights: 7 rows are 4 + 3, since a tile of one row stalls.
template <int kRows, int kPanels, class Kernel>
void walk_panels(const Kernel& kernel, const PanelWalk& walk) {
  const int64_t tiles = (walk.rows + kRows - 1) / kRows;
  const int64_t short_height = walk.rows / tiles, tall_tiles = walk.rows % tiles;
  Tile tile{};
  tile.advance = (walk.step_bytes + tiles - 1) / tiles;
  for (tile.panel = 0; tile.panel < walk.panels; tile.panel += kPanels) {
    const char* const strip = walk.b + tile.panel * walk.panel_bytes;
    for (tile.step = 0; tile.step < walk.steps; tile.step += walk.block_steps) {
      const bool last_block = tile.step + walk.block_steps >= walk.steps;
      tile.steps = last_block ? walk.steps - tile.step : walk.block_steps;
      tile.b = strip + tile.step * walk.step_bytes;
      tile.ahead = last_block ? strip + kPanels * walk.panel_bytes : tile.b + tile.steps * walk.step_bytes;
      tile.row = 0;
      for (int64_t i = 0; i < tiles; ++i) {
        const int64_t height = short_height + (i < tall_tiles);
        run_tile<kRows, kPanels>(kernel, tile, height, walk.panels - tile.panel);
        tile.row += height;
        tile.ahead += tile.steps * tile.advance;
      }
    }
  }
}

}  // namespace pf::cpu
