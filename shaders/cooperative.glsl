// A product on cooperative matrices of SIDE x SIDE, with fp16 operands and fp32 sums. Each subgroup
// keeps TILE_ROWS x TILE_COLUMNS of them, and `k_splits` subgroups each take a part of K.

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

uint tiles() { return uint(SUBGROUPS / k_splits); }
int tile_row(uint tile) { return int(tile / uint(block_quads / (TILE_COLUMNS * SIDE_QUADS))) * TILE_ROWS * SIDE; }
int tile_quad(uint tile) { return int(tile * TILE_COLUMNS * SIDE_QUADS % uint(block_quads)); }

void multiply() {
  uint tile = gl_SubgroupID % tiles();
  UNROLL for (int iteration = 0; iteration < block_k_steps / (k_splits * SIDE_QUADS); ++iteration) {
    int k_step = (iteration * k_splits + int(gl_SubgroupID / tiles())) * SIDE_QUADS;
    Right rights[TILE_COLUMNS];
    UNROLL for (int j = 0; j < TILE_COLUMNS; ++j) {
      coopMatLoad(rights[j], staged, right_slot(4 * k_step, tile_quad(tile) + j * SIDE_QUADS), block_quads + PAD, BY_ROWS);
    }
    UNROLL for (int i = 0; i < TILE_ROWS; ++i) {
      Left a;
      coopMatLoad(a, staged, left_slot(tile_row(tile) + i * SIDE, k_step), block_k_steps + PAD, BY_ROWS);
      UNROLL for (int j = 0; j < TILE_COLUMNS; ++j) {
        sums[i * TILE_COLUMNS + j] = coopMatMulAdd(a, rights[j], sums[i * TILE_COLUMNS + j]);
      }
    }
  }
}

vec4 shared_sums(uint vector) { return uintBitsToFloat(uvec4(staged[2 * vector], staged[2 * vector + 1])); }

void main() {
  Block block = own_block();
  if (is_surplus(block)) return;
  UNROLL for (int i = 0; i < MATRICES; ++i) sums[i] = Sums(0.0);
  run_passes(block);

  // Which thread holds which element is unspecified, so the sums go through shared memory to their
  // epilogue, `sums_per_round` matrices from each subgroup at a time.
  uint vectors = tiles() * sums_per_round * MATRIX_QUADS;
  [[dont_unroll]] for (int first = 0; first < MATRICES; first += sums_per_round) {
    if (first > 0) barrier();
#define SHARE(n) if (n < MATRICES && n - n % sums_per_round == first) \
    coopMatStore(sums[n % MATRICES], staged, 2 * (gl_SubgroupID * sums_per_round + n % sums_per_round) * MATRIX_QUADS, 2 * SIDE_QUADS, BY_ROWS);
    EACH_OF_16(SHARE)
    barrier();
    [[dont_unroll]] for (uint vector = gl_LocalInvocationID.x; vector < vectors; vector += WORKGROUP) {
      uint tile = vector / MATRIX_QUADS / sums_per_round, matrix = first + vector / MATRIX_QUADS % sums_per_round;
      int row = block.row + tile_row(tile) + int(matrix / TILE_COLUMNS * SIDE + vector / SIDE_QUADS % SIDE);
      int column = block.column + 4 * (tile_quad(tile) + int(matrix % TILE_COLUMNS * SIDE_QUADS + vector % SIDE_QUADS));
      if (is_past_edge(row, column)) continue;
      vec4 total = shared_sums(vector);
      UNROLL for (int k_split = 1; k_split < k_splits; ++k_split) total += shared_sums(vector + k_split * vectors);
      finish(block.batch, row, column, total);
    }
  }
}
