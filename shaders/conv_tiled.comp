// A convolution, or one phase of a transposed one, as a matrix product with one row for each output
// pixel and one batch for each group. Channels are split as (group, channel in the group).

#include "epilogue.glsl"
#include "conv_window.glsl"

struct Row {
  ivec2 corner;
  int image_start;
};

struct Step {
  ivec2 tap;
  int channel;
  int group;
};

Index output_index(int group, int row, int channel) {
  uvec3 place = uint(row) / uvec3(1, output_size.x, output_size.x * output_size.y);
  return Index(ivec4(place.xy % uvec2(output_size), channel, group), ivec4(place.z, 0, 0, 0));
}

Row row_at(int group, int row) {
  Index index = output_index(group, row, 0);
  ivec2 corner = window_corner(index.low.xy);
  index.low.xy = ivec2(0);
  return Row(corner, x_address(index));
}

Step step_at(int group, int number) {
  uint quads = uint(group_inputs + 3) / 4u, tap = uint(number) / quads;
  return Step(ivec2(tap % uint(kernel.x), tap / uint(kernel.x)), int(uint(number) % quads * 4u), group);
}

vec4 left(Row row, Step step) {
  ivec2 pixel;
  bool inside = input_pixel(row.corner, step.tap, pixel) || padded == 0;
  // A branch here would keep the loads of a tile from being in flight together.
  ivec3 moves = ivec3(inside ? pixel : ivec2(0), step.channel) * x_access.strides.low.xyz;
  vec4 values = x_load(row.image_start + moves.x + moves.y + moves.z, lanes_within(group_inputs, step.channel));
  return mix(vec4(0), values, bvec4(inside));
}

// Prepacking pads the channels with zeros, so whole texels need no mask.
mat4 right(Step step, int column) {
  int address = weight_texel_address(step.tap, step.channel, column, step.group);
  mat4 block;
  UNROLL for (int i = 0; i < 4; ++i) block[i] = weight_texel(address + i * weight_access.strides.low.y);
  return block;
}

void finish(int group, int row, int column, vec4 sums) {
  Index index = output_index(group, row, column);
  int count = lanes_within(columns, column);
  y_store(y_address(index), count, epilogue(sums, index, count));
}

#include "product.glsl"
