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

#ifdef COOPERATIVE
#include "cooperative.glsl"
#else
#include "tiled.glsl"
#endif
