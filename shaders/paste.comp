// y = background, with x laid over it from `corner` on, its elements `intervals` apart.

#include "each.glsl"

bool hits(ivec4 distance, ivec4 interval, ivec4 size) {
  uvec4 whole = uvec4(distance) / uvec4(interval);
  return all(lessThan(whole, uvec4(size))) && ivec4(whole) * interval == distance && all(greaterThanEqual(distance, ivec4(0)));
}

y_Texel compute(Index index, int count) {
  Index distance = moved(index, corner, -1);
  if (hits(distance.low, intervals.low, sizes.low) && hits(distance.high, intervals.high, sizes.high)) {
    return x_read(Index(distance.low / intervals.low, distance.high / intervals.high), count);
  }
  return background_read(index, count);
}
