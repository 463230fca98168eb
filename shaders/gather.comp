// y = x at the places that `indices` gives, in a dim of `size` whose stride is `dim_stride`.

#include "each.glsl"
#include "status.glsl"

y_Texel compute(Index index, int count) {
  indices_Lane place = indices_element(indices_address(index));
  if (wrap != 0 && place < 0) place += size;
  if (place < 0 || place >= size) {
    fail();
    return y_Texel(0);
  }
  return x_load(x_address(index) + int(place) * dim_stride, count);
}
