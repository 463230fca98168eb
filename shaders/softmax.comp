// Softmax, or its logarithm. With `hidden_is_zero`, a row that is all -inf gives zeros.

#include "math.glsl"

bool summing = false;

#define Sum vec4
Sum combine(Sum a, Sum b) { return summing ? a + b : LANES(Sum, op_maximum, a, b); }

#include "rows.glsl"
#include "passes.glsl"

// A row whose peak is not finite is all NaN in the end, so no other case needs care here.
vec4 powers(vec4 exponents) { return mix(exp(exponents), vec4(0), lessThan(exponents, vec4(-104.0))); }

// Lanes past the end read as -inf, which neither the peak nor the sum notices.
vec4 scores(int turn) { return mix(vec4(-INFINITY), values_of(turn), lanes_below(lanes_of(turn))); }

vec4 below(vec4 peak, int turn) {
  precise vec4 distance = scores(turn) - peak;
  return distance;
}

void main() {
  begin_row(0, reduced.total);
  vec4 peak = vec4(-INFINITY), total = vec4(0);
  EACH_TURN peak = combine(peak, scores(turn));
  peak = across_row(peak);
  summing = true;
  EACH_TURN total += powers(below(peak, turn));
  total = mix(vec4(NAN), across_row(total), bvec4(is_finite(peak.x), is_finite(peak.y), is_finite(peak.z), is_finite(peak.w)));
  bvec4 hidden = equal(floatBitsToInt(peak), floatBitsToInt(vec4(-INFINITY)));
  vec4 logarithm = vec4(op_log(total.x), op_log(total.y), op_log(total.z), op_log(total.w));
  EACH_TURN {
    vec4 result = take_log != 0 ? below(peak, turn) - logarithm : powers(below(peak, turn)) / total;
    if (hidden_is_zero != 0) result = mix(result, vec4(0), hidden);
    y_store(y_address(index_of(turn)), lanes_of(turn), result);
  }
}
