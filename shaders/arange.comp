// y[i] = start + i * increment.

#include "each.glsl"

y_Texel compute(Index index, int count) {
  return y_Texel(start_literal() + increment_literal() * y_Lane(index.low.x));
}
