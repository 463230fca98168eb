// Softmax, or its logarithm. With `hidden_is_zero`, a row that is all -inf gives zeros.

#include "math.glsl"

bool summing = false;

#define Sum vec4
Sum combine(Sum a, Sum b) { return summing ? a + b : LANES(Sum, op_maximum, a, b); }

#include "rows.glsl"

vec4 powers(vec4 exponents) {
  return vec4(op_exp(exponents.x), op_exp(exponents.y), op_exp(exponents.z), op_exp(exponents.w));
}

// Lanes past the end read as -inf, which neither the peak nor the sum notices.
vec4 scores(Index index) {
  int count = lanes_at(index);
  return mix(vec4(-INFINITY), x_read(index, count), lanes_below(count));
}

void main() {
  Index start = row_start();
  vec4 peak = vec4(-INFINITY), total = vec4(0);
  for (int step = sharer(); step < steps_end(); step += sharers) {
    peak = combine(peak, scores(row_step(start, step)));
  }
  peak = across_row(peak);
  summing = true;
  for (int step = sharer(); step < steps_end(); step += sharers) {
    total += powers(scores(row_step(start, step)) - peak);
  }
  total = across_row(total);
  bvec4 hidden = equal(floatBitsToInt(peak), floatBitsToInt(vec4(-INFINITY)));
  vec4 logarithm = vec4(op_log(total.x), op_log(total.y), op_log(total.z), op_log(total.w));
  for (int step = sharer(); step < steps_end(); step += sharers) {
    Index index = row_step(start, step);
    precise vec4 below = scores(index) - peak;
    vec4 result = take_log != 0 ? below - logarithm : powers(below) / total;
    if (hidden_is_zero != 0) result = mix(result, vec4(0), hidden);
    y_store(y_address(index), lanes_at(index), result);
  }
}
