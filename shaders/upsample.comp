// Nearest or bilinear resizing. `size` is that of x, and the steps are its pixels per pixel of y.

#include "each.glsl"

x_Texel pixel(Index index, ivec2 place, int count) {
  return x_read(Index(ivec4(min(place, size - 1), index.low.zw), index.high), count);
}

y_Texel compute(Index index, int count) {
  vec2 steps = vec2(column_step, row_step);
#if BILINEAR
  float shift = align_corners != 0 ? 0.0 : 0.5;
  vec2 source = clamp((vec2(index.low.xy) + shift) * steps - shift, vec2(0), vec2(size - 1));
  vec2 far = source - floor(source);
  vec4 result = vec4(0);
  UNROLL for (int corner = 0; corner < 4; ++corner) {
    ivec2 side = ivec2(corner & 1, corner >> 1);
    vec2 weights = mix(1.0 - far, far, bvec2(side));
    result += weights.x * weights.y * pixel(index, ivec2(source) + side, count);
  }
  return result;
#else
  precise vec2 source = vec2(index.low.xy) * steps;
  return pixel(index, ivec2(min(source, vec2(size))), count);
#endif
}
