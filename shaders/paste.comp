// y = background, with x laid over it from `corner` on at intervals of `steps`.

#include "each.glsl"

bool hits(ivec4 distance, ivec4 step, ivec4 size) {
  uvec4 whole = uvec4(distance) / uvec4(step);
  return all(lessThan(whole, uvec4(size))) && ivec4(whole) * step == distance && all(greaterThanEqual(distance, ivec4(0)));
}

y_Texel compute(Index index, int count) {
  Index distance = moved(index, corner, -1);
  if (hits(distance.low, steps.low, sizes.low) && hits(distance.high, steps.high, sizes.high)) {
    return x_read(Index(distance.low / steps.low, distance.high / steps.high), count);
  }
  return background_read(index, count);
}
