// For kernels that combine the elements of each row: all those that differ only in reduced dims.
//   kept, reduced  the rows, and the steps of one row; whichever has lane_axis counts in texels
//   lanes_reduced  the lanes of a texel are of one row, and not of four
//   sharers        the invocations that share a row, a power of two
// Define Sum, the type of four partial results, and `Sum combine(Sum, Sum)` before including this.

shared Sum partials[WORKGROUP];

// Neighbouring invocations go where memory is contiguous: along the row, or across rows.
int sharer_stride() { return lanes_reduced != 0 ? 1 : WORKGROUP / sharers; }
int sharer() { return digit(sharer_stride(), sharers); }
int row_in_group() { return digit(lanes_reduced != 0 ? sharers : 1, WORKGROUP / sharers); }
int row_number() { return workgroup_number() * (WORKGROUP / sharers) + row_in_group(); }

// Surplus invocations must still reach every barrier, so they take a row of no steps.
int steps_end() { return row_number() < kept.total ? reduced.total : 0; }

Index row_start() { return locate_texel(kept, row_number(), lane_axis); }
Index row_step(Index start, int step) { return moved(start, locate_texel(reduced, step, lane_axis), 1); }
int lanes_at(Index index) { return lanes_within(lane_size, inner(index, lane_axis)); }

// The whole row's result, in every sharer and in every lane that belongs to the row.
Sum across_row(Sum partial) {
  if (lanes_reduced != 0) {
    partial = combine(partial, partial.yxwz);
    partial = combine(partial, partial.zwxy);
  }
  if (sharers == 1) return partial;
  int local = int(gl_LocalInvocationID.x);
  partials[local] = partial;
  barrier();
  // Eight at a time, since a round costs a barrier.
  UNROLL for (int left = sharers; left > 1; left /= 8) {
    int reach = max(left / 8, 1);
    if (sharer() < reach) {
      UNROLL for (int k = reach; k < left; k += reach) partial = combine(partial, partials[local + k * sharer_stride()]);
      partials[local] = partial;
    }
    barrier();
  }
  partial = partials[local - sharer() * sharer_stride()];
  barrier();
  return partial;
}
