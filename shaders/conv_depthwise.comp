// Depthwise convolution with the lanes along the channels. Each thread computes `tile` outputs
// side by side. Above 1 that needs a dilation of 1, and each input is read once for all of them.

#include "epilogue.glsl"
#include "conv_window.glsl"

vec4 weights_at(int column, int row, int channel) {
  return weight_texel(weight_texel_address(ivec2(column, row), 0, channel, 0));
}

void main() {
  int number = thread_number();
  if (number >= space.total) return;
  Index index = locate(space, number);
  index.low.xz *= ivec2(tile, 4);
  int count = lanes_within(channels, index.low.z);
  ivec2 corner = window_corner(index.low.xy);
  vec4 sums[MAX_TILE];
  UNROLL for (int i = 0; i < tile; ++i) sums[i] = vec4(0);

  KERNEL_LOOP for (int row = 0; row < kernel.y; ++row) {
    KERNEL_LOOP for (int column = 0; column < kernel.x + (tile - 1) * stride.x; ++column) {
      ivec2 pixel;
      bool inside = input_pixel(corner, ivec2(column, row), pixel);
      vec4 values = x_read(Index(ivec4(inside ? pixel : ivec2(0), index.low.zw), index.high), count);
      values = mix(vec4(0), values, bvec4(inside));
      UNROLL for (int i = 0; i < tile; ++i) {
        int tap = column - i * stride.x;
        if (tap >= 0 && tap < kernel.x) sums[i] += values * weights_at(tap, row, index.low.z);
      }
    }
  }

  UNROLL for (int i = 0; i < tile; ++i) {
    if (index.low.x < output_width) y_store(y_address(index), count, epilogue(sums[i], index, count));
    ++index.low.x;
  }
}
