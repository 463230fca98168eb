// A product of a `rows` x depth matrix and a depth x `columns` one, for each of `batches`.
// The depth is counted in `steps` of four. The including shader defines:
//   Row row_at(batch, row)             what is the same all along one row of the left matrix
//   Step step_at(batch, step)          what is the same for one step in every row
//   vec4 left(Row, Step)               four elements of that row
//   mat4 right(Step, column)           four vectors of columns, one for each of those elements
//   void finish(batch, row, column, vec4 sums)

// Where this workgroup's part of the result starts.
struct Block {
  int batch;
  int row;
  int column;
};

Block own_block() {
  int across = (columns + 4 * block_quads - 1) / (4 * block_quads);
  int down = (rows + block_rows - 1) / block_rows;
  int number = workgroup_number();
  return Block(number / (across * down), number / across % down * block_rows, number % across * 4 * block_quads);
}

// Past an edge, an invocation repeats the last row or columns, and drops what it gets.
int within_rows(int row) { return rows % block_rows == 0 ? row : min(row, rows - 1); }
int within_columns(int column) { return columns % (4 * block_quads) == 0 ? column : min(column, (columns - 1) & ~3); }

// NVIDIA's compiler stops unrolling when a shader has grown large, and one index that is not a
// constant then moves all the sums from registers to memory, at a quarter of the speed.
#define EACH_OF_16(f) f(0) f(1) f(2) f(3) f(4) f(5) f(6) f(7) f(8) f(9) f(10) f(11) f(12) f(13) f(14) f(15)

#ifdef COOPERATIVE
#include "cooperative.glsl"
#else
#include "tiled.glsl"
#endif
