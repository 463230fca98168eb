// y = x, across layouts and dtypes. Staging is this too, with one side in host memory.

#include "each.glsl"

y_Texel compute(Index index, int count) {
  x_Texel texel = x_read(index, count);
#if y_DTYPE == BOOL && x_IS_FLOAT
  return ivec4(bvec4(floatBitsToInt(texel) & 0x7fffffff));
#elif y_DTYPE == BOOL
  return ivec4(notEqual(texel, x_Texel(0)));
#else
  return y_Texel(texel);
#endif
}
