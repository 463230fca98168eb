// Batch norm with stored statistics, where it is not fused into a convolution.

#include "each.glsl"
#include "math.glsl"

y_Texel compute(Index index, int count) {
  vec4 spread = variance_read(index, count) + eps;
  vec4 inverse = vec4(op_rsqrt(spread.x), op_rsqrt(spread.y), op_rsqrt(spread.z), op_rsqrt(spread.w));
  precise vec4 scale = weight_read(index, count) * inverse;
  precise vec4 shift = bias_read(index, count) - mean_read(index, count) * scale;
  return x_read(index, count) * scale + shift;
}
