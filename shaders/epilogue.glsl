// What follows a convolution or a matrix product in the same dispatch. Each stage that stands for
// a node of its own overflows where y's dtype does, just as it would unfused.

#include "math.glsl"

#if x_IS_FLOAT
float activate_none(float x) { return x; }
#define UNARY(name) float activate_##name(float x) { return op_##name(x); }
UNARY(relu) UNARY(sigmoid) UNARY(silu) UNARY(hardswish) UNARY(hardsigmoid) UNARY(gelu) UNARY(gelu_tanh)
float activate_clamp(float x) { return op_clamp(x, first_argument, second_argument); }
float activate_leaky_relu(float x) { return op_leaky_relu(x, first_argument); }

#define CASE(number, name) case number: return activate_##name(x);
float activate(float x) {
  switch (activation) { activation_CASES }
  return x;
}

vec4 as_stored(vec4 x) { return y_DTYPE == FLOAT16 ? overflow_like_half(x) : x; }
#endif

// `index` is in y. The scale and shift are a batch norm's, folded on the host.
y_Texel epilogue(T4 sums, Index index, int count) {
#if x_IS_FLOAT
  if (scaled != 0) sums *= alpha;
#endif
  if (bias_present()) sums += bias_read(index, count);
#if x_IS_FLOAT
#ifdef scale_DTYPE  // Only a convolution has this tensor.
  if (scale_present()) sums = as_stored(sums) * scale_read(index, count) + shift_read(index, count);
#endif
  if (residual_present()) sums = as_stored(sums) + residual_read(index, count);
  if (activation != activation_none_NUMBER) {
    sums = as_stored(sums);
    UNROLL for (int lane = 0; lane < 4; ++lane) sums[lane] = activate(sums[lane]);
  }
#endif
  return sums;
}
