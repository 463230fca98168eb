// Any convolution, one element at a time, for any layout of y.

#include "each.glsl"
#include "epilogue.glsl"
#include "conv_window.glsl"

y_Texel compute(Index index, int count) {
  int group = index.low.z / group_outputs;
  // Depthwise weights are packed as one group, whatever the convolution's groups.
  int packed_group = index.low.z / packed_outputs, output_channel = index.low.z % packed_outputs;
  ivec2 corner = window_corner(index.low.xy);
  float sum = 0.0;
  for (int number = 0; number < kernel.x * kernel.y; ++number) {
    ivec2 tap = ivec2(number % kernel.x, number / kernel.x), pixel;
    if (!input_pixel(corner, tap, pixel)) continue;
    for (int channel = 0; channel < group_inputs; ++channel) {
      Index source = Index(ivec4(pixel, group * group_inputs + channel, index.low.w), index.high);
      int weights = weight_texel_address(tap, channel, output_channel, packed_group);
      sum += x_element(x_address(source)) * weight_element(weights + lane_of(output_channel));
    }
  }
  return epilogue(vec4(sum), index, count);
}
