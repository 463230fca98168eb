// Layer norm, or without `centred`, RMS norm. The variance takes a second pass, since the mean of
// the squares less the square of the mean cancels badly.

#include "math.glsl"

#define Sum vec4
Sum combine(Sum a, Sum b) { return a + b; }

#include "rows.glsl"

vec4 deviations(Index index, vec4 mean) {
  int count = lanes_at(index);
  return mix(vec4(0), x_read(index, count) - mean, lanes_below(count));
}

void main() {
  Index start = row_start();
  vec4 mean = vec4(0), squares = vec4(0);
  if (centred != 0) {
    for (int step = sharer(); step < steps_end(); step += sharers) {
      Index index = row_step(start, step);
      mean += x_read(index, lanes_at(index));
    }
    mean = across_row(mean) / float(row_size);
  }
  for (int step = sharer(); step < steps_end(); step += sharers) {
    vec4 deviation = deviations(row_step(start, step), mean);
    squares += deviation * deviation;
  }
  vec4 variance = across_row(squares) / float(row_size) + eps;
  vec4 scale = vec4(op_rsqrt(variance.x), op_rsqrt(variance.y), op_rsqrt(variance.z), op_rsqrt(variance.w));
  for (int step = sharer(); step < steps_end(); step += sharers) {
    Index index = row_step(start, step);
    int count = lanes_at(index);
    precise vec4 normal = deviations(index, mean) * scale;
    vec4 result = normal;
    if (weight_present()) result *= weight_read(index, count);
    if (bias_present()) result += bias_read(index, count);
    y_store(y_address(index), count, result);
  }
}
