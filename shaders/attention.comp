// y = softmax(scale * x @ k.T + mask) @ v, where the weights of a few queries fit in shared memory.
// A row of rows.glsl is the scores of four queries, one in each lane. The lanes of k, v and y run
// along their last dim. `across` sharers take different columns of v, and the rest split the keys.

#include "softmax.glsl"

// So few invocations spend most of their time waiting, unless each starts several loads at once.
#define IN_FLIGHT 8

// For each row of the workgroup: its queries, element by element, and after them its weights.
shared vec4 stash[ROOM];

int slot(int place) { return place * sharer_stride() + row_in_group(); }
int padded_depth() { return (depth + 3) & ~3; }

Index in_batch(int row, int column) { return Index(ivec4(column, row, start.low.zw), start.high); }

void stash_queries() {
  for (int i = sharer(); i < padded_depth(); i += sharers) {
    stash[slot(i)] = i < depth ? x_read(in_batch(start.low.y, i), lanes_at(start)) : vec4(0);
  }
}

void hold_scores() {
  UNROLL for (int turn = 0; turn < HELD; ++turn) held[turn] = vec4(0);
  for (int first = 0; first < depth; first += 2 * IN_FLIGHT) {
    UNROLL for (int i = 0; i < 2 * IN_FLIGHT; i += 4) {
      int element = first + i;
      if (depth % (2 * IN_FLIGHT) != 0 && element >= depth) continue;
      mat4 queries;
      UNROLL for (int lane = 0; lane < 4; ++lane) queries[lane] = stash[slot(element + lane)];
      UNROLL for (int turn = 0; turn < HELD; ++turn) {
        vec4 key = k_read(in_batch(index_to_read(turn).low.x, element), lanes_within(depth, element));
        UNROLL for (int lane = 0; lane < 4; ++lane) held[turn] = fma(queries[lane], vec4(key[lane]), held[turn]);
      }
    }
  }
  UNROLL for (int turn = 0; turn < HELD; ++turn) {
    held[turn] *= scale;
    if (mask_present()) held[turn] += mask_read(index_to_read(turn), lanes_at(start));
  }
}

void give(Index index, vec4 weights) { stash[slot(padded_depth() + index.low.x)] = weights; }

// For each query, this sharer's part of one vector of columns.
mat4 weighted(int column, int slice, int slices) {
  mat4 sums = mat4(0);
  for (int first = slice; first < end_step; first += IN_FLIGHT * slices) {
    vec4 values[IN_FLIGHT];
    UNROLL for (int i = 0; i < IN_FLIGHT; ++i) {
      values[i] = v_read(in_batch(min(first + i * slices, end_step - 1), column), lanes_within(width, column));
    }
    UNROLL for (int i = 0; i < IN_FLIGHT; ++i) {
      int key = first + i * slices;
      if (key < end_step) sums += outerProduct(values[i], stash[slot(padded_depth() + key)]);
    }
  }
  return sums;
}

void main() {
  enter_row(0, reduced.total);
  stash_queries();
  barrier();
  hold_scores();
  softmax();
  barrier();

  int slices = sharers / across, slice = digit(across * sharer_stride(), slices), local = int(gl_LocalInvocationID.x);
  for (int first = 0; first < width; first += 4 * across) {
    int column = first + 4 * digit(sharer_stride(), across);
    mat4 sums = column < width ? weighted(column, slice, slices) : mat4(0);
    // The slices add up one query at a time. Rotating the sums keeps them in registers.
    [[dont_unroll]] for (int query = 0; query < 4; ++query) {
      partials[local] = sums[0];
      sums = mat4(sums[1], sums[2], sums[3], sums[0]);
      barrier();
      if (slice == 0 && column < width && end_step > 0 && query < lanes_at(start)) {
        vec4 total = partials[local];
        UNROLL for (int other = 1; other < slices; ++other) total += partials[local + other * across * sharer_stride()];
        y_store(y_address(in_batch(start.low.y + query, column)), lanes_within(width, column), total);
      }
      barrier();
    }
  }
}
