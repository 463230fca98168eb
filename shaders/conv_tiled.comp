// A convolution, or one phase of a transposed one, as a matrix product with one row for each output
// pixel and one batch for each group. Channels are split as (group, channel in the group).

#include "epilogue.glsl"
#include "conv_window.glsl"

struct Row {
  ivec2 corner;
  int x_start;
};

struct KStep {
  int count;
  // From a window's corner to this tap.
  ivec2 reach;
  int x_offset;
  int weight_start;
};

// `number` counts through three nested dims, of which the inner two have these sizes. This gives the
// number itself, and how many times each of those two dims has wrapped around.
ivec3 wraps(int number, ivec2 sizes) { return ivec3(uint(number) / uvec3(1, sizes.x, sizes.x * sizes.y)); }

// The address offset of that place. For contiguous dims all terms but the first fold away, and with
// them the divisions.
int offset_of(ivec3 wrapped, ivec2 sizes, ivec3 strides) {
  ivec3 terms = wrapped * (strides - ivec3(0, sizes * strides.xy));
  return terms.x + terms.y + terms.z;
}

Row row_at(int group, int row) {
  ivec3 wrapped = wraps(row, output_size), strides = ivec3(x_access.strides.low.xy * stride, x_access.strides.high.x);
  int first = x_address(Index(ivec4(-padding, 0, group), ivec4(0)));
  return Row(window_corner(wrapped.xy - wrapped.yz * output_size), first + offset_of(wrapped, output_size, strides));
}

KStep k_step_at(int group, int number) {
  ivec2 sizes = ivec2((group_inputs + 3) / 4, kernel.x);
  ivec3 wrapped = kernel == ivec2(1) ? ivec3(number, 0, 0) : wraps(number, sizes);
  ivec3 place = wrapped - ivec3(wrapped.yz * sizes, 0);
  ivec3 weight_strides = ivec3(weight_access.strides.high.x, weight_access.strides.low.zw);
  return KStep(
      lanes_within(group_inputs, 4 * place.x),
      place.yz * dilation,
      offset_of(wrapped, sizes, x_access.strides.low.zxy * ivec3(4, dilation)),
      weight_texel_address(ivec2(0), 0, 0, group) + offset_of(wrapped, sizes, weight_strides));
}

bool is_inside(Row row, KStep k_step) {
  uvec2 pixel = uvec2(row.corner + k_step.reach);
  bool across = pixel.x < uint(size.x), down = pixel.y < uint(size.y);
  return padded == 0 || across && down;
}

int left_address(Row row, KStep k_step) { return row.x_start + k_step.x_offset; }

int right_address(KStep k_step, int element, int column) {
  return k_step.weight_start + element * weight_access.strides.low.y + (column >> 2) * weight_access.strides.high.y;
}

// Prepacking pads the channels with zeros, so whole texels need no mask.
mat4 right(KStep k_step, int column) {
  mat4 block;
  UNROLL for (int i = 0; i < 4; ++i) block[i] = weight_texel(right_address(k_step, i, column));
  return block;
}

#if WIDE
uvec4 right_eight(KStep k_step, int element, int column) { return weight_eight(right_address(k_step, element, column)); }
#endif

void finish(int group, int row, int column, vec4 sums) {
  ivec3 wrapped = in_one_line != 0 ? ivec3(row, 0, 0) : wraps(row, output_size);
  Index index = Index(ivec4(wrapped.xy - wrapped.yz * output_size, column, group), ivec4(wrapped.z, 0, 0, 0));
  int count = lanes_within(columns, column);
  y_store(y_address(index), count, epilogue(sums, index, count));
}

#include "product.glsl"
