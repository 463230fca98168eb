// A product of a `rows` x `depth` matrix and a `depth` x `columns` one, for each of `batches`.
// Each invocation keeps tile_rows x tile_quads vectors of sums in registers. A workgroup has
// `across` of them side by side, and `slices` that split the depth and then add up their sums.
//
// The including shader defines, with depth counted in steps of four:
//   Row row_at(batch, row)             what is the same all along one row of the left matrix
//   Step step_at(batch, step)          what is the same for one step in every row
//   vec4 left(Row, Step)               four elements of that row
//   mat4 right(Step, column)           four vectors of columns, one for each of those elements
//   void finish(batch, row, column, vec4 sums)

// When slices add up, each invocation hands over ROUND vectors at a time.
shared vec4 handed[WORKGROUP * ROUND];

void main() {
  int down = WORKGROUP / (across * slices);
  int blocks_across = (columns + 4 * tile_quads * across - 1) / (4 * tile_quads * across);
  int blocks_down = (rows + tile_rows * down - 1) / (tile_rows * down);
  int block = workgroup_number();
  int batch = block / (blocks_across * blocks_down);
  if (batch >= batches) return;
  int first_column = block % blocks_across * 4 * tile_quads * across;
  int first_row = block / blocks_across % blocks_down * tile_rows * down;

  // Neighbours differ in column, then in slice, so that a subgroup reads whole cache lines.
  int local = int(gl_LocalInvocationID.x);
  int own_column = first_column + 4 * (local % across);
  int slice = local / across % slices;
  int own_row = first_row + local / (across * slices);

  // Past an edge, an invocation repeats the last row or columns and drops the result.
  Row lines[MAX_TILE_ROWS];
  UNROLL for (int i = 0; i < tile_rows; ++i) lines[i] = row_at(batch, min(own_row + i * down, rows - 1));
  vec4 sums[MAX_TILE_VECTORS];
  UNROLL for (int i = 0; i < tile_rows * tile_quads; ++i) sums[i] = vec4(0);

  for (int number = slice; number < steps; number += slices) {
    Step step = step_at(batch, number);
    vec4 lefts[MAX_TILE_ROWS];
    UNROLL for (int i = 0; i < tile_rows; ++i) lefts[i] = left(lines[i], step);
    UNROLL for (int j = 0; j < tile_quads; ++j) {
      mat4 rights = right(step, min(own_column + 4 * j * across, (columns - 1) & ~3));
      UNROLL for (int i = 0; i < tile_rows; ++i) {
        vec4 sum = sums[i * tile_quads + j];
        sum = fma(rights[0], lefts[i].xxxx, sum);
        sum = fma(rights[1], lefts[i].yyyy, sum);
        sum = fma(rights[2], lefts[i].zzzz, sum);
        sums[i * tile_quads + j] = fma(rights[3], lefts[i].wwww, sum);
      }
    }
  }

  // The slices share out the tile's vectors: this one ends with the totals of every slices-th.
  int vectors = tile_rows * tile_quads, owned = (vectors + slices - 1) / slices;
  UNROLL for (int first = 0; first < (slices > 1 ? vectors : 0); first += ROUND) {
    if (first > 0) barrier();
    UNROLL for (int i = 0; i < min(ROUND, vectors); ++i) handed[i * WORKGROUP + local] = sums[first + i];
    barrier();
    UNROLL for (int i = first / slices; i < min((first + ROUND + slices - 1) / slices, owned); ++i) {
      int place = slice + i * slices - first;
      if (place < 0 || place >= min(ROUND, vectors)) continue;
      vec4 total = vec4(0);
      UNROLL for (int other = 0; other < slices; ++other) {
        total += handed[place * WORKGROUP + local + (other - slice) * across];
      }
      sums[i] = total;
    }
  }

  UNROLL for (int i = 0; i < owned; ++i) {
    int vector = slice + i * slices;
    int row = own_row + vector / tile_quads * down;
    int column = own_column + 4 * (vector % tile_quads) * across;
    if (vector < vectors && row < rows && column < columns) finish(batch, row, column, sums[i]);
  }
}
