// Pooling over width and height. Each ivec2 parameter holds the width's value, then the height's.
// An axis with `adaptive` set divides its `size` among that many outputs, in place of a kernel.
// A long window takes two passes, each with one axis `pooled`: the width, then the height.

#include "each.glsl"
#include "math.glsl"

// floor(a * b / c), whose product may need more than 32 bits.
int scaled(int a, int b, int c, int round_up) {
#if USES_INT64
  return int((int64_t(a) * b + round_up * (c - 1)) / c);
#else
  return (a * b + round_up * (c - 1)) / c;
#endif
}

// Along one axis: the first tap, and the end of the taps. Both may lie in the padding.
ivec2 window(int axis, int place) {
  if (adaptive[axis] != 0) {
    return ivec2(scaled(place, size[axis], adaptive[axis], 0), scaled(place + 1, size[axis], adaptive[axis], 1));
  }
  int first = place * stride[axis] - padding[axis];
  return ivec2(first, first + kernel[axis] * dilation[axis]);
}

y_Texel compute(Index index, int count) {
  ivec2 columns = window(0, index.low.x), rows = window(1, index.low.y);
  ivec2 first = ivec2(columns.x, rows.x), end = ivec2(columns.y, rows.y);
  ivec2 border = padding * count_include_pad;
  ivec2 counted = min(end, size + border) - max(first, -border);
  first = mix(index.low.xy, first, bvec2(pooled));
  end = mix(index.low.xy + 1, end, bvec2(pooled));
  T4 result = T4(AVERAGE != 0 ? T(0) : LOWEST);
  ivec4 places = ivec4(-1);
  for (int row = first.y; row < end.y; row += dilation.y) {
    for (int column = first.x; column < end.x; column += dilation.x) {
      if (column < 0 || (column >= size.x && pooled.x != 0) || row < 0 || row >= size.y) continue;
      T4 values = x_read(Index(ivec4(column, row, index.low.zw), index.high), count);
#if AVERAGE
      result += values;
#else
#if INDICES
      UNROLL for (int lane = 0; lane < 4; ++lane) {
        if (places[lane] < 0 || is_nan(values[lane]) || op_gt(values[lane], result[lane])) {
          places[lane] = row * size.x + column;
        }
      }
#endif
      result = LANES(T4, op_maximum, result, values);
#endif
    }
  }
#if AVERAGE
  return pooled.y == 0 ? result : result / float(divisor != 0 ? divisor : counted.x * counted.y);
#elif INDICES
  return y_Texel(places);
#else
  return result;
#endif
}
