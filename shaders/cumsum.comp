// Each sharer sums one stretch of the row, learns the total before it, and walks it again.

#define Sum x_Texel
Sum combine(Sum a, Sum b) { return a + b; }

#include "rows.glsl"

// The running sums within one texel.
Sum running(Index index) {
  Sum values = x_read(index, lanes_at(index));
  if (lanes_reduced == 0) return values;
  values.yw += values.xz;
  values.zw += values.yy;
  return values;
}

Sum last(Sum sums) { return lanes_reduced != 0 ? sums.wwww : sums; }

void main() {
  Index start = row_start();
  int length = (reduced.total + sharers - 1) / sharers;
  int first = sharer() * length, end = min(first + length, steps_end());
  Sum before = Sum(0);
  if (sharers > 1) {
    Sum own = Sum(0);
    for (int step = first; step < end; ++step) own += last(running(row_step(start, step)));
    // Add up the earlier sharers of a band, then the earlier bands of a band of bands, and so on.
    int local = int(gl_LocalInvocationID.x);
    UNROLL for (int band = 1; band < sharers; band *= 8) {
      partials[local] = before + own;
      barrier();
      int last_before = local - (sharer() % band + 1) * sharer_stride();
      for (int back = 0; back < sharer() / band % 8; ++back) before += partials[last_before - back * band * sharer_stride()];
      barrier();
    }
  }
  for (int step = first; step < end; ++step) {
    Index index = row_step(start, step);
    Sum sums = before + running(index);
    y_store(y_address(index), lanes_at(index), sums);
    before = last(sums);
  }
}
