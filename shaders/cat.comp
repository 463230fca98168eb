// Up to four pieces, which end at `ends` along `axis`. Their offsets let them take y's indices.

#include "each.glsl"

y_Texel compute(Index index, int count) {
  int place = inner(index, axis);
  if (place < ends.x) return first_read(index, count);
  if (place < ends.y) return second_read(index, count);
  if (place < ends.z) return third_read(index, count);
  return fourth_read(index, count);
}
