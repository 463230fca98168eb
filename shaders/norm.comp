// Layer norm, or without `centred`, RMS norm. The variance takes a second pass, since the mean of
// the squares less the square of the mean cancels badly.

#include "math.glsl"

#define Sum vec4
Sum combine(Sum a, Sum b) { return a + b; }

#include "rows.glsl"
#include "passes.glsl"

vec4 deviations(int turn, vec4 mean) { return mix(vec4(0), values_of(turn) - mean, lanes_below(lanes_of(turn))); }

void main() {
  begin_row(0, reduced.total);
  vec4 mean = vec4(0), squares = vec4(0);
  if (centred != 0) {
    EACH_TURN mean += values_of(turn);
    mean = across_row(mean) / float(row_size);
  }
  EACH_TURN {
    vec4 deviation = deviations(turn, mean);
    squares += deviation * deviation;
  }
  vec4 variance = across_row(squares) / float(row_size) + eps;
  vec4 scale = vec4(op_rsqrt(variance.x), op_rsqrt(variance.y), op_rsqrt(variance.z), op_rsqrt(variance.w));
  EACH_TURN {
    Index index = index_of(turn);
    int count = lanes_of(turn);
    precise vec4 normal = deviations(turn, mean) * scale;
    vec4 result = normal;
    if (weight_present()) result *= weight_read(index, count);
    if (bias_present()) result += bias_read(index, count);
    y_store(y_address(index), count, result);
  }
}
