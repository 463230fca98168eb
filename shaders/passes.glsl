// Passes over one row of x, or some texels of it, for a kernel on rows.glsl. Where no thread takes
// more than HELD texels, it reads them once and keeps them in registers. A HELD of 0 keeps nothing.

Index start;
int first_texel, end_texel;

int texel_of(int iteration) { return first_texel + thread_in_row() + iteration * threads_per_row; }
Index index_of(int iteration) { return texel_index(start, texel_of(iteration)); }
int lanes_of(int iteration) { return lanes_at(index_of(iteration)); }

// KEEP replaces an iteration's held values by a result, and KEPT gives that result back. If nothing
// is held, KEPT computes it again.
#if HELD > 0
x_Texel held[HELD + SPARE_ELEMENTS];
x_Texel values_of(int iteration) { return held[iteration]; }
#define EACH_ITERATION UNROLL for (int iteration = 0; iteration < HELD; ++iteration) if (texel_of(iteration) < end_texel)
#define KEEP(iteration, result) held[iteration] = (result)
#define KEPT(iteration, result) held[iteration]
#else
x_Texel values_of(int iteration) { return x_read(index_of(iteration), lanes_of(iteration)); }
// If no thread has a second iteration, the test must be the same in all: NVIDIA's driver 580
// miscompiles the loop otherwise.
bool has_iteration(int iteration) { return (reduced.total <= threads_per_row ? first_texel + iteration * threads_per_row : texel_of(iteration)) < end_texel; }
#define EACH_ITERATION for (int iteration = 0; has_iteration(iteration); ++iteration) if (texel_of(iteration) < end_texel)
#define KEEP(iteration, result)
#define KEPT(iteration, result) (result)
#endif

// For a kernel that fills `held` by itself.
void enter_row(int first, int count) {
  start = row_start();
  first_texel = first;
  end_texel = min(first + count, texels_end());
}

// Surplus iterations read the last texel again, since a branch would serialize the loads.
Index index_to_read(int iteration) { return texel_index(start, min(texel_of(iteration), reduced.total - 1)); }

void begin_row(int first, int count) {
  enter_row(first, count);
#if HELD > 0
  UNROLL for (int iteration = 0; iteration < HELD; ++iteration) {
    Index index = index_to_read(iteration);
    held[iteration] = x_read(index, lanes_at(index));
  }
#endif
}
