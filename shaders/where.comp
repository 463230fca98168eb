// y = condition ? chosen : otherwise.

#include "each.glsl"

y_Texel compute(Index index, int count) {
  return mix(otherwise_read(index, count), chosen_read(index, count), bvec4(condition_read(index, count)));
}
