// A product on cooperative matrices of SIDE x SIDE, with fp16 operands and fp32 sums. Each subgroup
// keeps TILE_ROWS x TILE_COLUMNS of them, and `slices` subgroups split the depth of each tile.

#define Left coopmat<float16_t, gl_ScopeSubgroup, SIDE, SIDE, gl_MatrixUseA>
#define Right coopmat<float16_t, gl_ScopeSubgroup, SIDE, SIDE, gl_MatrixUseB>
#define Sums coopmat<float, gl_ScopeSubgroup, SIDE, SIDE, gl_MatrixUseAccumulator>
#define BY_ROWS gl_CooperativeMatrixLayoutRowMajor
// As bits, since the same memory later holds the fp32 sums.
#define Staged uvec2
#define PAD 2
Staged to_staged(vec4 values) { return pack_halves(values); }
#include "staging.glsl"

const int MATRICES = TILE_ROWS * TILE_COLUMNS;
const int SIDE_QUADS = SIDE / 4, MATRIX_QUADS = SIDE * SIDE_QUADS;
Sums sums[MATRICES];

uint tiles() { return uint(SUBGROUPS / slices); }
int tile_row(uint tile) { return int(tile / uint(block_quads / (TILE_COLUMNS * SIDE_QUADS))) * TILE_ROWS * SIDE; }
int tile_quad(uint tile) { return int(tile * TILE_COLUMNS * SIDE_QUADS % uint(block_quads)); }

void multiply() {
  uint tile = gl_SubgroupID % tiles();
  UNROLL for (int turn = 0; turn < block_steps / (slices * SIDE_QUADS); ++turn) {
    int step = (turn * slices + int(gl_SubgroupID / tiles())) * SIDE_QUADS;
    Right rights[TILE_COLUMNS];
    UNROLL for (int j = 0; j < TILE_COLUMNS; ++j) {
      coopMatLoad(rights[j], staged, right_slot(4 * step, tile_quad(tile) + j * SIDE_QUADS), block_quads + PAD, BY_ROWS);
    }
    UNROLL for (int i = 0; i < TILE_ROWS; ++i) {
      Left a;
      coopMatLoad(a, staged, left_slot(tile_row(tile) + i * SIDE, step), block_steps + PAD, BY_ROWS);
      UNROLL for (int j = 0; j < TILE_COLUMNS; ++j) {
        sums[i * TILE_COLUMNS + j] = coopMatMulAdd(a, rights[j], sums[i * TILE_COLUMNS + j]);
      }
    }
  }
}

vec4 handed(uint vector) { return uintBitsToFloat(uvec4(staged[2 * vector], staged[2 * vector + 1])); }

void main() {
  Block block = own_block();
  if (is_surplus(block)) return;
  UNROLL for (int i = 0; i < MATRICES; ++i) sums[i] = Sums(0.0);
  run_passes(block);

  // How a matrix is spread over invocations is hidden, so they go through shared memory, `handful`
  // from each subgroup at a time.
  uint vectors = tiles() * handful * MATRIX_QUADS;
  [[dont_unroll]] for (int first = 0; first < MATRICES; first += handful) {
    if (first > 0) barrier();
#define HAND(n) if (n < MATRICES && n - n % handful == first) \
    coopMatStore(sums[n % MATRICES], staged, 2 * (gl_SubgroupID * handful + n % handful) * MATRIX_QUADS, 2 * SIDE_QUADS, BY_ROWS);
    EACH_OF_16(HAND)
    barrier();
    [[dont_unroll]] for (uint vector = gl_LocalInvocationID.x; vector < vectors; vector += WORKGROUP) {
      uint tile = vector / MATRIX_QUADS / handful, matrix = first + vector / MATRIX_QUADS % handful;
      int row = block.row + tile_row(tile) + int(matrix / TILE_COLUMNS * SIDE + vector / SIDE_QUADS % SIDE);
      int column = block.column + 4 * (tile_quad(tile) + int(matrix % TILE_COLUMNS * SIDE_QUADS + vector % SIDE_QUADS));
      if (is_past_edge(row, column)) continue;
      vec4 total = handed(vector);
      UNROLL for (int slice = 1; slice < slices; ++slice) total += handed(vector + slice * vectors);
      finish(block.batch, row, column, total);
    }
  }
}
