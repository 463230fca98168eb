// The skeleton of a kernel that combines the elements of each row. A row is all the elements whose
// indices differ only in the reduced dims. Its parameters:
//   kept             the Space of the rows
//   reduced          the Space of one row. Of these two, the one with lane_axis counts in texels
//   lanes_reduced    whether a texel's four lanes belong to one row, or else to four rows
//   threads_per_row  how many threads share a row: a power of two
// Define Sum, the type of four partial results, and `Sum combine(Sum, Sum)` before including this.

shared Sum partials[WORKGROUP];

// Neighbouring threads go where memory is contiguous: along the row, or across rows.
int thread_stride() { return lanes_reduced != 0 ? 1 : WORKGROUP / threads_per_row; }
int thread_in_row() { return digit(thread_stride(), threads_per_row); }
int row_in_group() { return digit(lanes_reduced != 0 ? threads_per_row : 1, WORKGROUP / threads_per_row); }
int row_number() { return workgroup_number() * (WORKGROUP / threads_per_row) + row_in_group(); }

// Surplus threads must still reach every barrier, so they take a row of no texels.
int texels_end() { return row_number() < kept.total ? reduced.total : 0; }

Index row_start() { return locate_texel(kept, row_number(), lane_axis); }
Index texel_index(Index start, int texel) { return moved(start, locate_texel(reduced, texel, lane_axis), 1); }
int lanes_at(Index index) { return lanes_within(lane_size, inner(index, lane_axis)); }

// Combines the threads' partial results. The row's result ends up in every thread of the row,
// and in every lane that belongs to it.
Sum across_row(Sum partial) {
  if (lanes_reduced != 0) {
    partial = combine(partial, partial.yxwz);
    partial = combine(partial, partial.zwxy);
  }
  if (threads_per_row == 1) return partial;
  int local = int(gl_LocalInvocationID.x);
  partials[local] = partial;
  barrier();
  // A tree with eight branches, since each level costs a barrier.
  UNROLL for (int left = threads_per_row; left > 1; left /= 8) {
    int reach = max(left / 8, 1);
    if (thread_in_row() < reach) {
      UNROLL for (int k = reach; k < left; k += reach) partial = combine(partial, partials[local + k * thread_stride()]);
      partials[local] = partial;
    }
    barrier();
  }
  partial = partials[local - thread_in_row() * thread_stride()];
  barrier();
  return partial;
}
