// Softmax over a row, or its logarithm. With `hidden_is_zero`, a row that is all -inf gives zeros.

#include "math.glsl"

bool summing = false;

#define Sum vec4
// A plain max may drop a NaN, which `distances` then brings back. That is not enough where the NaN's
// row could be taken for one that is all -inf.
Sum combine(Sum a, Sum b) { return summing ? a + b : hidden_is_zero != 0 ? LANES(Sum, op_maximum, a, b) : max(a, b); }

#include "rows.glsl"
#include "passes.glsl"

// A row with a NaN among these is all NaN in the end, so no other case needs care here.
vec4 powers(vec4 exponents) { return exp(max(exponents, -200.0)); }

// Lanes past the end read as -inf, which neither the peak nor the sum notices.
vec4 scores(int iteration) { return mix(vec4(-INFINITY), values_of(iteration), lanes_below(lanes_of(iteration))); }

vec4 below(vec4 peak, int iteration) {
  precise vec4 distance = scores(iteration) - peak;
  return distance;
}

vec4 unscaled(vec4 distance) { return take_log != 0 ? distance : powers(distance); }

// The including shader defines this, to take the result for the texel at `index`.
void emit(Index index, vec4 result);

void softmax() {
  vec4 peak = vec4(-INFINITY), total = vec4(0), distances = vec4(0);
  EACH_ITERATION peak = combine(peak, scores(iteration));
  peak = across_row(peak);
  summing = true;
  EACH_ITERATION {
    vec4 distance = below(peak, iteration);
    total += powers(distance);
    distances += distance;
    KEEP(iteration, unscaled(distance));
  }
  total = across_row(mix(total, distances, is_nan(distances)));
  bvec4 hidden = equal(floatBitsToInt(peak), floatBitsToInt(vec4(-INFINITY)));
  vec4 logarithm = vec4(op_log(total.x), op_log(total.y), op_log(total.z), op_log(total.w));
  EACH_ITERATION {
    vec4 result = KEPT(iteration, unscaled(below(peak, iteration)));
    result = take_log != 0 ? result - logarithm : result / total;
    if (hidden_is_zero != 0) result = mix(result, vec4(0), hidden);
    emit(index_of(iteration), result);
  }
}
