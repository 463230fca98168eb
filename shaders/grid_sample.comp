// y = x sampled at the points of `grid`, whose two coordinates lie `coordinate_stride` addresses apart.

#include "each.glsl"

vec2 to_pixels(vec2 coordinates) {
  vec2 unit = (clamp(coordinates, -1e6, 1e6) + 1.0) / 2.0;
  return align_corners != 0 ? unit * vec2(size - 1) : unit * vec2(size) - 0.5;
}

vec2 folded(vec2 pixel) {
  if (padding == padding_zeros_NUMBER) return pixel;
  if (padding == padding_reflection_NUMBER) {
    float edge = align_corners != 0 ? 0.0 : -0.5;
    vec2 width = vec2(max(size - align_corners, 1));
    vec2 distance = abs(pixel - edge);
    vec2 flips = floor(distance / width);
    vec2 extra = distance - flips * width;
    pixel = edge + mix(extra, width - extra, bvec2(ivec2(flips) & 1));
  }
  return clamp(pixel, vec2(0), vec2(size - 1));
}

float cubic(float gap) {
  const float A = -0.75;
  if (gap <= 1.0) return ((A + 2.0) * gap - (A + 3.0)) * gap * gap + 1.0;
  return A * (((gap - 5.0) * gap + 8.0) * gap - 4.0);
}

y_Texel compute(Index index, int count) {
  int point = grid_address(index);
  vec2 pixel = to_pixels(vec2(grid_element(point), grid_element(point + coordinate_stride)));
  int side = mode == mode_bicubic_NUMBER ? 4 : mode == mode_bilinear_NUMBER ? 2 : 1;
  if (side < 4) pixel = folded(pixel);
  vec2 corner = side == 1 ? roundEven(pixel) : floor(pixel) - float(side / 4);
  vec4 result = vec4(0);
  // Not unrolled: SwiftShader takes minutes and gigabytes over 16 taps in each of four lanes.
  for (int tap = 0; tap < side * side; ++tap) {
    vec2 place = corner + vec2(tap % side, tap / side), gap = abs(pixel - place);
    vec2 weights = side == 4 ? vec2(cubic(gap.x), cubic(gap.y)) : side == 2 ? 1.0 - gap : vec2(1);
    if (side == 4) place = roundEven(folded(place));
    if (all(greaterThanEqual(place, vec2(0))) && all(lessThan(place, vec2(size)))) {
      result += weights.x * weights.y * x_read(Index(ivec4(place, index.low.zw), index.high), count);
    }
  }
  return result;
}
