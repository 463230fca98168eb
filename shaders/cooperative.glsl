// A product on cooperative matrices of SIDE x SIDE, with fp16 operands and fp32 sums. Each subgroup
// keeps TILE_ROWS x TILE_COLUMNS of them, and `slices` subgroups split the depth of each tile.

#define Left coopmat<float16_t, gl_ScopeSubgroup, SIDE, SIDE, gl_MatrixUseA>
#define Right coopmat<float16_t, gl_ScopeSubgroup, SIDE, SIDE, gl_MatrixUseB>
#define Sums coopmat<float, gl_ScopeSubgroup, SIDE, SIDE, gl_MatrixUseAccumulator>
#define BY_ROWS gl_CooperativeMatrixLayoutRowMajor
#define Staged f16vec4
#define PAD 2
#include "staging.glsl"

const int MATRICES = TILE_ROWS * TILE_COLUMNS;
const int SIDE_QUADS = SIDE / 4, MATRIX_QUADS = SIDE * SIDE_QUADS;
shared vec4 handed[SUBGROUPS * MATRIX_QUADS];

void main() {
  Block block = own_block();
  if (block.batch >= batches) return;
  int across = block_quads / (TILE_COLUMNS * SIDE_QUADS), tiles = SUBGROUPS / slices;
  int subgroup = int(gl_SubgroupID);
  int own_quad = subgroup % across * TILE_COLUMNS * SIDE_QUADS;
  int own_row = subgroup % tiles / across * TILE_ROWS * SIDE;
  Sums sums[MATRICES];
  UNROLL for (int i = 0; i < MATRICES; ++i) sums[i] = Sums(0.0);

  start_staging(block);
  for (int first_step = 0; first_step < steps; first_step += block_steps) {
    stage(block, first_step);
    UNROLL for (int turn = 0; turn < block_steps / (slices * SIDE_QUADS); ++turn) {
      int step = (turn * slices + subgroup / tiles) * SIDE_QUADS;
      Right rights[TILE_COLUMNS];
      UNROLL for (int j = 0; j < TILE_COLUMNS; ++j) {
        coopMatLoad(rights[j], staged, right_slot(4 * step, own_quad + j * SIDE_QUADS), block_quads + PAD, BY_ROWS);
      }
      UNROLL for (int i = 0; i < TILE_ROWS; ++i) {
        Left a;
        coopMatLoad(a, staged, left_slot(own_row + i * SIDE, step), block_steps + PAD, BY_ROWS);
        UNROLL for (int j = 0; j < TILE_COLUMNS; ++j) {
          sums[i * TILE_COLUMNS + j] = coopMatMulAdd(a, rights[j], sums[i * TILE_COLUMNS + j]);
        }
      }
    }
    barrier();
  }

  // How a matrix is spread over invocations is hidden, so each goes through shared memory.
  UNROLL for (int i = 0; i < MATRICES; ++i) {
    if (i > 0) barrier();
#define HAND(n) if (n < MATRICES && i == n) coopMatStore(sums[n % MATRICES], handed, subgroup * MATRIX_QUADS, SIDE_QUADS, BY_ROWS);
    EACH_OF_16(HAND)
    barrier();
    UNROLL for (int j = 0; j * WORKGROUP < tiles * MATRIX_QUADS; ++j) {
      int tile = item(j) / MATRIX_QUADS;
      int row = block.row + (tile / across * TILE_ROWS + i / TILE_COLUMNS) * SIDE + item(j) / SIDE_QUADS % SIDE;
      int column = block.column + (tile % across * TILE_COLUMNS + i % TILE_COLUMNS) * SIDE + 4 * (item(j) % SIDE_QUADS);
      if (tile >= tiles || row >= rows || column >= columns) continue;
      vec4 total = handed[item(j)];
      UNROLL for (int slice = 1; slice < slices; ++slice) total += handed[item(j) + slice * tiles * MATRIX_QUADS];
      finish(block.batch, row, column, total);
    }
  }
}
