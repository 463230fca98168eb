// The product of tiled.glsl, from the same five functions, on cooperative matrices: fp16 operands
// staged in shared memory, and fp32 sums. Each subgroup keeps TILE_ROWS x TILE_COLUMNS matrices of
// SIDE x SIDE. A workgroup has ACROSS x DOWN of those tiles, and SLICES that split the depth.

#define Left coopmat<float16_t, gl_ScopeSubgroup, SIDE, SIDE, gl_MatrixUseA>
#define Right coopmat<float16_t, gl_ScopeSubgroup, SIDE, SIDE, gl_MatrixUseB>
#define Sums coopmat<float, gl_ScopeSubgroup, SIDE, SIDE, gl_MatrixUseAccumulator>

// Widths are in vectors of four.
const int SIDE_QUADS = SIDE / 4;
const int BLOCK_ROWS = SIDE * TILE_ROWS * DOWN;
const int BLOCK_QUADS = SIDE_QUADS * TILE_COLUMNS * ACROSS;
const int BLOCK_STEPS = SIDE_QUADS * TILE_DEPTH * SLICES;
const int ROWS_AT_ONCE = WORKGROUP / BLOCK_STEPS;
const int LEFT_LOADS = (BLOCK_ROWS + ROWS_AT_ONCE - 1) / ROWS_AT_ONCE;
const int RIGHT_LOADS = (BLOCK_STEPS * BLOCK_QUADS + WORKGROUP - 1) / WORKGROUP;
// Padded, so that the rows of one matrix fall in different banks.
const int LEFT_STRIDE = BLOCK_STEPS + 2, RIGHT_STRIDE = BLOCK_QUADS + 2;
const int MATRIX_QUADS = SIDE * SIDE_QUADS, SLICE_QUADS = ACROSS * DOWN * MATRIX_QUADS;

shared f16vec4 lefts[BLOCK_ROWS * LEFT_STRIDE];
shared f16vec4 rights[4 * BLOCK_STEPS * RIGHT_STRIDE];
shared vec4 handed[SLICES * SLICE_QUADS];

int batch, first_column;
Row lines[LEFT_LOADS];
// The next block of each operand, fetched while this one is multiplied.
f16vec4 next_lefts[LEFT_LOADS];
f16vec4 next_rights[4 * RIGHT_LOADS];

void fetch(int first_step) {
  int local = int(gl_LocalInvocationID.x);
  bool whole = steps % BLOCK_STEPS == 0;
  int number = first_step + local % BLOCK_STEPS;
  Step step = step_at(batch, min(number, steps - 1));
  UNROLL for (int i = 0; i < LEFT_LOADS; ++i) {
    f16vec4 values = f16vec4(left(lines[i], step));
    next_lefts[i] = whole || number < steps ? values : f16vec4(0);
  }
  UNROLL for (int i = 0; i < RIGHT_LOADS; ++i) {
    int item = local + i * WORKGROUP;
    if (BLOCK_STEPS * BLOCK_QUADS % WORKGROUP != 0 && item >= BLOCK_STEPS * BLOCK_QUADS) continue;
    number = first_step + item / BLOCK_QUADS;
    int column = min(first_column + 4 * (item % BLOCK_QUADS), (columns - 1) & ~3);
    mat4 block = right(step_at(batch, min(number, steps - 1)), column);
    UNROLL for (int k = 0; k < 4; ++k) {
      next_rights[4 * i + k] = whole || number < steps ? f16vec4(block[k]) : f16vec4(0);
    }
  }
}

void stage() {
  int local = int(gl_LocalInvocationID.x);
  UNROLL for (int i = 0; i < LEFT_LOADS; ++i) {
    int row = local / BLOCK_STEPS + i * ROWS_AT_ONCE;
    if (row < BLOCK_ROWS) lefts[row * LEFT_STRIDE + local % BLOCK_STEPS] = next_lefts[i];
  }
  UNROLL for (int i = 0; i < 4 * RIGHT_LOADS; ++i) {
    int item = local + i / 4 * WORKGROUP;
    int row = 4 * (item / BLOCK_QUADS) + i % 4;
    if (row < 4 * BLOCK_STEPS) rights[row * RIGHT_STRIDE + item % BLOCK_QUADS] = next_rights[i];
  }
}

void main() {
  int blocks_across = (columns + 4 * BLOCK_QUADS - 1) / (4 * BLOCK_QUADS);
  int blocks_down = (rows + BLOCK_ROWS - 1) / BLOCK_ROWS;
  int block = workgroup_number(), local = int(gl_LocalInvocationID.x);
  batch = block / (blocks_across * blocks_down);
  if (batch >= batches) return;
  first_column = block % blocks_across * 4 * BLOCK_QUADS;
  int first_row = block / blocks_across % blocks_down * BLOCK_ROWS;
  UNROLL for (int i = 0; i < LEFT_LOADS; ++i) {
    lines[i] = row_at(batch, min(first_row + local / BLOCK_STEPS + i * ROWS_AT_ONCE, rows - 1));
  }

  int subgroup = int(gl_SubgroupID);
  int own_quad = subgroup % ACROSS * TILE_COLUMNS * SIDE_QUADS;
  int own_row = subgroup / ACROSS % DOWN * TILE_ROWS * SIDE;
  int own_step = subgroup / (ACROSS * DOWN) * TILE_DEPTH * SIDE_QUADS;
  Sums sums[TILE_ROWS * TILE_COLUMNS];
  [[unroll]] for (int i = 0; i < TILE_ROWS * TILE_COLUMNS; ++i) sums[i] = Sums(0.0);

  if (steps > 0) fetch(0);
  for (int first_step = 0; first_step < steps; first_step += BLOCK_STEPS) {
    stage();
    barrier();
    if (first_step + BLOCK_STEPS < steps) fetch(first_step + BLOCK_STEPS);
    [[unroll]] for (int k = 0; k < TILE_DEPTH; ++k) {
      int step = own_step + k * SIDE_QUADS;
      Right b[TILE_COLUMNS];
      [[unroll]] for (int j = 0; j < TILE_COLUMNS; ++j) {
        coopMatLoad(b[j], rights, 4 * step * RIGHT_STRIDE + own_quad + j * SIDE_QUADS, RIGHT_STRIDE, gl_CooperativeMatrixLayoutRowMajor);
      }
      [[unroll]] for (int i = 0; i < TILE_ROWS; ++i) {
        Left a;
        coopMatLoad(a, lefts, (own_row + i * SIDE) * LEFT_STRIDE + step, LEFT_STRIDE, gl_CooperativeMatrixLayoutRowMajor);
        [[unroll]] for (int j = 0; j < TILE_COLUMNS; ++j) {
          sums[i * TILE_COLUMNS + j] = coopMatMulAdd(a, b[j], sums[i * TILE_COLUMNS + j]);
        }
      }
    }
    barrier();
  }

  // How a matrix is spread over invocations is hidden, so each goes through shared memory.
  [[unroll]] for (int i = 0; i < TILE_ROWS * TILE_COLUMNS; ++i) {
    if (i > 0) barrier();
    coopMatStore(sums[i], handed, subgroup * MATRIX_QUADS, SIDE_QUADS, gl_CooperativeMatrixLayoutRowMajor);
    barrier();
    UNROLL for (int first = 0; first < SLICE_QUADS; first += WORKGROUP) {
      int item = first + local, owner = item / MATRIX_QUADS;
      int row = first_row + (owner / ACROSS * TILE_ROWS + i / TILE_COLUMNS) * SIDE + item / SIDE_QUADS % SIDE;
      int column = first_column + (owner % ACROSS * TILE_COLUMNS + i % TILE_COLUMNS) * SIDE + 4 * (item % SIDE_QUADS);
      if (item >= SLICE_QUADS || row >= rows || column >= columns) continue;
      vec4 total = handed[item];
      UNROLL for (int slice = 1; slice < SLICES; ++slice) total += handed[item + slice * SLICE_QUADS];
      finish(batch, row, column, total);
    }
  }
}
