// Running sums. Each thread sums its chunk of the row, gets the total of the chunks before it, and
// then goes through its chunk again to store the results.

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
  int length = (reduced.total + threads_per_row - 1) / threads_per_row;
  int first = thread_in_row() * length, end = min(first + length, texels_end());
  Sum before = Sum(0);
  if (threads_per_row > 1) {
    Sum own = Sum(0);
    for (int texel = first; texel < end; ++texel) own += last(running(texel_index(start, texel)));
    // A scan in bands of eight: the earlier threads of a band, then the earlier bands, and so on.
    int local = int(gl_LocalInvocationID.x);
    UNROLL for (int band = 1; band < threads_per_row; band *= 8) {
      partials[local] = before + own;
      barrier();
      int last_before = local - (thread_in_row() % band + 1) * thread_stride();
      for (int back = 0; back < thread_in_row() / band % 8; ++back) before += partials[last_before - back * band * thread_stride()];
      barrier();
    }
  }
  for (int texel = first; texel < end; ++texel) {
    Index index = texel_index(start, texel);
    Sum sums = before + running(index);
    y_store(y_address(index), lanes_at(index), sums);
    before = last(sums);
  }
}
