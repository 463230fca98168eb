// Rearranges the weight x into y, a channels-packed tensor of sizes (4, rows, columns), by finding
// the weight that each lane holds. docs/layouts.md draws the layouts.

#include "each.glsl"

y_Texel compute(Index index, int count) {
  int column = index.low.x, row = index.low.y, lane = index.low.z;
  int input_quads = (group_inputs + 3) / 4, output_quads = (group_outputs + 3) / 4;
  ivec2 tap;
  int input_channel, output_quad, group;
  if (method == method_depthwise_NUMBER) {
    tap = ivec2(column % kernel.x, column / kernel.x);
    input_channel = 0;
    output_quad = row;
    group = 0;
  } else if (method == method_rows_NUMBER) {
    int taps = row / (4 * input_quads);
    tap = ivec2(taps % kernel.x, taps / kernel.x % kernel.y);
    input_channel = row % (4 * input_quads);
    output_quad = column;
    group = taps / (kernel.x * kernel.y);
  } else {
    tap.y = row % kernel.y;
    output_quad = row / kernel.y % output_quads;
    group = row / (kernel.y * output_quads);
    if (method == method_transposed_NUMBER) {
      tap = kernel - 1 - ivec2(column / (4 * input_quads), tap.y);
      input_channel = column % (4 * input_quads);
    } else {
      tap.x = column / 4 % kernel.x;
      input_channel = column / (4 * kernel.x) * 4 + column % 4;
    }
  }
  int output_channel = 4 * output_quad + lane;
  if (input_channel >= group_inputs || output_channel >= group_outputs) return y_Texel(0);
  ivec2 channels = ivec2(input_channel, group * group_outputs + output_channel);
  if (method == method_transposed_NUMBER) channels = ivec2(output_channel, group * group_inputs + input_channel);
  return x_read(Index(ivec4(tap, channels), ivec4(0)), count);
}
