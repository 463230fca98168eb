// A product by plain arithmetic. Each thread keeps tile_rows x tile_quads vectors of sums in
// registers. With split-K, `k_splits` threads each take a part of K, and then add up their sums.
// With STAGED the operands pass through shared memory. Otherwise they are read where they lie.

#if STAGED
#define Staged vec4
#define PAD 1
Staged to_staged(vec4 values) { return values; }
#include "staging.glsl"
#else
shared vec4 staged[SHARED_VECTORS];
#endif

vec4 sums[MAX_TILE_VECTORS + SPARE_ELEMENTS];
vec4 lefts[MAX_TILE_ROWS + SPARE_ELEMENTS];

#if MAX_TILE_VECTORS > 16
// Only a CPU is given such a tile, and would take long to compile an epilogue for each vector.
#define STORE_LOOP [[dont_unroll]]
vec4 totals[MAX_TILE_VECTORS];
vec4 sum_at(int number) { return totals[number]; }
#else
#define STORE_LOOP UNROLL
vec4 sum_at(int number) {
#define PICK(i) if (i < MAX_TILE_VECTORS && number == i) sum = sums[i % MAX_TILE_VECTORS];
  vec4 sum = vec4(0);
  EACH_OF_16(PICK)
  return sum;
}
#endif

void accumulate(int quad, mat4 rights) {
  UNROLL for (int i = 0; i < tile_rows; ++i) {
    vec4 sum = sums[i * tile_quads + quad];
    sum = fma(rights[0], lefts[i].xxxx, sum);
    sum = fma(rights[1], lefts[i].yyyy, sum);
    sum = fma(rights[2], lefts[i].zzzz, sum);
    sums[i * tile_quads + quad] = fma(rights[3], lefts[i].wwww, sum);
  }
}

// A tile's rows and vectors are spread out, so that neighbouring threads read neighbouring
// addresses. The workgroup is `down` threads high and `across` threads wide.
int across() { return block_quads / tile_quads; }
int down() { return block_rows / tile_rows; }
int own_row(int i) { return digit(across() * (STAGED != 0 ? 1 : k_splits), down()) + i * down(); }
int own_quad(int j) { return digit(1, across()) + j * across(); }
int k_split_stride() { return across() * (STAGED != 0 ? down() : 1); }
int own_k_split() { return digit(k_split_stride(), k_splits); }

#if STAGED
void multiply() {
  INNER_LOOP for (int iteration = 0; iteration < block_k_steps / k_splits; ++iteration) {
    int k_step = iteration * k_splits + own_k_split();
    UNROLL for (int i = 0; i < tile_rows; ++i) lefts[i] = staged[left_slot(own_row(i), k_step)];
    UNROLL for (int j = 0; j < tile_quads; ++j) {
      mat4 rights;
      UNROLL for (int k = 0; k < 4; ++k) rights[k] = staged[right_slot(4 * k_step + k, own_quad(j))];
      accumulate(j, rights);
    }
  }
}
#else
// A branch here would keep the loads of a tile from being in flight together.
vec4 left(Row row, KStep k_step) {
  bool inside = is_inside(row, k_step);
  return mix(vec4(0), x_load(inside ? left_address(row, k_step) : x_access.offset, k_step.count), bvec4(inside));
}

void run_passes(Block block) {
  Row lines[MAX_TILE_ROWS + SPARE_ELEMENTS];
  UNROLL for (int i = 0; i < tile_rows; ++i) lines[i] = row_at(block.batch, within_rows(block.row + own_row(i)));
  for (int number = own_k_split(); number < k_steps; number += k_splits) {
    KStep k_step = k_step_at(block.batch, number);
    UNROLL for (int i = 0; i < tile_rows; ++i) lefts[i] = left(lines[i], k_step);
    UNROLL for (int j = 0; j < tile_quads; ++j) accumulate(j, right(k_step, within_columns(block.column + 4 * own_quad(j))));
  }
}
#endif

void main() {
  Block block = own_block();
  if (is_surplus(block)) return;
  int local = int(gl_LocalInvocationID.x), k_split = own_k_split(), vectors = tile_rows * tile_quads;
  UNROLL for (int i = 0; i < vectors; ++i) sums[i] = vec4(0);
  run_passes(block);

#if MAX_TILE_VECTORS > 16
  UNROLL for (int i = 0; i < vectors; ++i) totals[i] = sums[i];
#endif
  // The threads of a split put `sums_per_round` vectors each in shared memory, and then divide the
  // work of adding those up and storing them.
  STORE_LOOP for (int first = 0; first < vectors; first += sums_per_round) {
    if (k_splits > 1) {
      if (first > 0) barrier();
      UNROLL for (int i = 0; i < sums_per_round; ++i) staged[i * WORKGROUP + local] = sum_at(first + i);
      barrier();
    }
    STORE_LOOP for (int iteration = 0; iteration * k_splits < sums_per_round; ++iteration) {
      int place = iteration * k_splits + k_split;
      int row = block.row + own_row(int(uint(first + place) / uint(tile_quads)));
      int column = block.column + 4 * own_quad(int(uint(first + place) % uint(tile_quads)));
      if (place >= sums_per_round || is_past_edge(row, column)) continue;
      vec4 total = k_splits > 1 ? vec4(0) : sum_at(first + iteration);
      UNROLL for (int other = 0; other < (k_splits > 1 ? k_splits : 0); ++other) {
        total += staged[place * WORKGROUP + local + (other - k_split) * k_split_stride()];
      }
      finish(block.batch, row, column, total);
    }
  }
}
