// Layer norm, or without `centred`, RMS norm. The variance takes a second pass, since the mean of
// the squares less the square of the mean cancels badly.

#include "math.glsl"

#define Sum vec4
Sum combine(Sum a, Sum b) { return a + b; }

#include "rows.glsl"
#include "passes.glsl"

vec4 deviations(int iteration, vec4 mean) { return mix(vec4(0), values_of(iteration) - mean, lanes_below(lanes_of(iteration))); }

void main() {
  begin_row(0, reduced.total);
  vec4 mean = vec4(0), squares = vec4(0);
  if (centred != 0) {
    EACH_ITERATION mean += values_of(iteration);
    mean = across_row(mean) / float(row_size);
  }
  EACH_ITERATION {
    vec4 deviation = deviations(iteration, mean);
    squares += deviation * deviation;
  }
  vec4 variance = across_row(squares) / float(row_size) + eps;
  vec4 scale = vec4(op_rsqrt(variance.x), op_rsqrt(variance.y), op_rsqrt(variance.z), op_rsqrt(variance.w));
  EACH_ITERATION {
    Index index = index_of(iteration);
    int count = lanes_of(iteration);
    precise vec4 normal = deviations(iteration, mean) * scale;
    vec4 result = normal;
    if (weight_present()) result *= weight_read(index, count);
    if (bias_present()) result += bias_read(index, count);
    y_store(y_address(index), count, result);
  }
}
