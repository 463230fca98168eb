// The skeleton of a tiled matrix product: for each of `batches`, a `rows` x K matrix (the tensor x)
// times a K x `columns` one. K is taken four elements at a time, in `k_steps` steps. A quad is a
// vector of four columns. The shader that includes this defines:
//   Row row_at(batch, row)              what the addresses along one row of x have in common
//   KStep k_step_at(batch, number)      the same for one step of K, with its `count` of lanes
//   bool is_inside(Row, KStep)          false where x is padding: zeros that are not stored
//   int left_address(Row, KStep)        the address of those four elements of x
//   mat4 right(KStep, column)           a quad of the right matrix for each of the four elements
//   uvec4 right_eight(KStep, element, column)   if WIDE, eight fp16 columns for one of them
//   void finish(batch, row, column, vec4 sums)  applies the epilogue to a quad, and stores it
//
// A small product runs each instruction only a few times, and mostly waits for its code to be
// fetched. So less code is faster, and a loop is unrolled only where registers depend on it.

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

// Past an edge, a thread reads the last row or quad again, and later drops its result.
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
