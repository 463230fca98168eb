// A product of a `rows` x depth matrix and a depth x `columns` one, for each of `batches`.
// The depth is counted in `steps` of four. The including shader defines:
//   Row row_at(batch, row)        what is the same all along one row of the left matrix, `x`
//   Step step_at(batch, step)     what is the same for one step in every row, with its `count` of lanes
//   bool is_inside(Row, Step)     false where the left matrix is zeros that are not stored
//   int left_address(Row, Step)   of four elements of that row
//   mat4 right(Step, column)      four vectors of columns, one for each of those elements
//   uvec4 right_eight(Step, element, column)   if WIDE, the bits of eight columns for one of them
//   void finish(batch, row, column, vec4 sums)
//
// A small product runs each instruction only a few times, and on its first turn waits for that to
// come from memory. So less code is faster, and loops that need no unrolling are kept.

// Where this workgroup's part of the result starts.
struct Block {
  int batch;
  int row;
  int column;
};

Block own_block() {
  // Dividing by a constant is far cheaper without a sign.
  uint across = uint(columns + 4 * block_quads - 1) / uint(4 * block_quads);
  uint down = uint(rows + block_rows - 1) / uint(block_rows);
  uint number = uint(workgroup_number()), line = number / across, batch = batches == 1 ? 0u : line / down;
  return Block(int(batch), int(line - batch * down) * block_rows, int(number - line * across) * 4 * block_quads);
}

bool is_surplus(Block block) { return block.batch >= batches || block.row >= rows; }

// Past an edge, an invocation repeats the last row or columns, and drops what it gets.
int within_rows(int row) { return rows % block_rows == 0 ? row : min(row, rows - 1); }
int within_columns(int column) { return columns % (4 * block_quads) == 0 ? column : min(column, (columns - 1) & ~3); }
bool is_past_edge(int row, int column) { return within_rows(row) != row || within_columns(column) != column; }

// NVIDIA's compiler stops unrolling when a shader has grown large, and one index that is not a
// constant then moves all the sums from registers to memory, at a quarter of the speed.
#define EACH_OF_16(f) f(0) f(1) f(2) f(3) f(4) f(5) f(6) f(7) f(8) f(9) f(10) f(11) f(12) f(13) f(14) f(15)

#ifdef COOPERATIVE
#include "cooperative.glsl"
#else
#include "tiled.glsl"
#endif
