// y = softmax(scale * x @ k.T + mask) @ v, where the weights of a few queries fit in shared memory.
// A row of rows.glsl is the scores of four queries, one in each lane. The lanes of k, v and y run
// along their last dim. In the last product, `across` threads of a row take different columns of v,
// and the row's threads are otherwise split over the keys.

#include "softmax.glsl"

// This kernel has few threads, so each hides latency by starting this many loads at once.
#define IN_FLIGHT 8

// For each row of the workgroup: its queries, element by element, and after them its weights.
shared vec4 row_cache[ROW_CACHE_VECTORS];

int slot(int place) { return place * thread_stride() + row_in_group(); }
int padded_depth() { return (depth + 3) & ~3; }

Index in_batch(int row, int column) { return Index(ivec4(column, row, start.low.zw), start.high); }

void share_queries() {
  for (int i = thread_in_row(); i < padded_depth(); i += threads_per_row) {
    row_cache[slot(i)] = i < depth ? x_read(in_batch(start.low.y, i), lanes_at(start)) : vec4(0);
  }
}

void hold_scores() {
  UNROLL for (int iteration = 0; iteration < HELD; ++iteration) held[iteration] = vec4(0);
  for (int first = 0; first < depth; first += 2 * IN_FLIGHT) {
    UNROLL for (int i = 0; i < 2 * IN_FLIGHT; i += 4) {
      int element = first + i;
      if (depth % (2 * IN_FLIGHT) != 0 && element >= depth) continue;
      mat4 queries;
      UNROLL for (int lane = 0; lane < 4; ++lane) queries[lane] = row_cache[slot(element + lane)];
      UNROLL for (int iteration = 0; iteration < HELD; ++iteration) {
        vec4 key = k_read(in_batch(index_to_read(iteration).low.x, element), lanes_within(depth, element));
        UNROLL for (int lane = 0; lane < 4; ++lane) held[iteration] = fma(queries[lane], vec4(key[lane]), held[iteration]);
      }
    }
  }
  UNROLL for (int iteration = 0; iteration < HELD; ++iteration) {
    held[iteration] *= scale;
    if (mask_present()) held[iteration] += mask_read(index_to_read(iteration), lanes_at(start));
  }
}

void emit(Index index, vec4 weights) { row_cache[slot(padded_depth() + index.low.x)] = weights; }

// For each query, this thread's part of one vector of columns.
mat4 weighted(int column, int k_split, int k_splits) {
  mat4 sums = mat4(0);
  for (int first = k_split; first < end_texel; first += IN_FLIGHT * k_splits) {
    vec4 values[IN_FLIGHT + SPARE_ELEMENTS];
    UNROLL for (int i = 0; i < IN_FLIGHT; ++i) {
      values[i] = v_read(in_batch(min(first + i * k_splits, end_texel - 1), column), lanes_within(width, column));
    }
    UNROLL for (int i = 0; i < IN_FLIGHT; ++i) {
      int key = first + i * k_splits;
      if (key < end_texel) sums += outerProduct(values[i], row_cache[slot(padded_depth() + key)]);
    }
  }
  return sums;
}

void main() {
  enter_row(0, reduced.total);
  share_queries();
  barrier();
  hold_scores();
  softmax();
  barrier();

  int k_splits = threads_per_row / across, k_split = digit(across * thread_stride(), k_splits), local = int(gl_LocalInvocationID.x);
  for (int first = 0; first < width; first += 4 * across) {
    int column = first + 4 * digit(thread_stride(), across);
    mat4 sums = column < width ? weighted(column, k_split, k_splits) : mat4(0);
    // The splits are added up for one query at a time. Rotating the sums keeps them in registers.
    [[dont_unroll]] for (int query = 0; query < 4; ++query) {
      partials[local] = sums[0];
      sums = mat4(sums[1], sums[2], sums[3], sums[0]);
      barrier();
      if (k_split == 0 && column < width && end_texel > 0 && query < lanes_at(start)) {
        vec4 total = partials[local];
        UNROLL for (int other = 1; other < k_splits; ++other) total += partials[local + other * across * thread_stride()];
        y_store(y_address(in_batch(start.low.y + query, column)), lanes_within(width, column), total);
      }
      barrier();
    }
  }
}
