// Softmax over a row, or its logarithm. With `hidden_is_zero`, a row that is all -inf gives zeros.

#include "math.glsl"

bool summing = false;

#define Sum vec4
// A peak may drop a NaN, which `distances` then shows, unless that would make its row look hidden.
Sum combine(Sum a, Sum b) { return summing ? a + b : hidden_is_zero != 0 ? LANES(Sum, op_maximum, a, b) : max(a, b); }

#include "rows.glsl"
#include "passes.glsl"

// A row with a NaN among these is all NaN in the end, so no other case needs care here.
vec4 powers(vec4 exponents) { return exp(max(exponents, -200.0)); }

// Lanes past the end read as -inf, which neither the peak nor the sum notices.
vec4 scores(int turn) { return mix(vec4(-INFINITY), values_of(turn), lanes_below(lanes_of(turn))); }

vec4 below(vec4 peak, int turn) {
  precise vec4 distance = scores(turn) - peak;
  return distance;
}

vec4 unscaled(vec4 distance) { return take_log != 0 ? distance : powers(distance); }

// Takes the result for the step at `index`.
void give(Index index, vec4 result);

void softmax() {
  vec4 peak = vec4(-INFINITY), total = vec4(0), distances = vec4(0);
  EACH_TURN peak = combine(peak, scores(turn));
  peak = across_row(peak);
  summing = true;
  EACH_TURN {
    vec4 distance = below(peak, turn);
    total += powers(distance);
    distances += distance;
    KEEP(turn, unscaled(distance));
  }
  total = across_row(mix(total, distances, is_nan(distances)));
  bvec4 hidden = equal(floatBitsToInt(peak), floatBitsToInt(vec4(-INFINITY)));
  vec4 logarithm = vec4(op_log(total.x), op_log(total.y), op_log(total.z), op_log(total.w));
  EACH_TURN {
    vec4 result = KEPT(turn, unscaled(below(peak, turn)));
    result = take_log != 0 ? result - logarithm : result / total;
    if (hidden_is_zero != 0) result = mix(result, vec4(0), hidden);
    give(index_of(turn), result);
  }
}
