// Where a convolution's taps fall. Each ivec2 parameter holds the width's value, then the height's.
// A transposed convolution is a plain one with a flipped kernel, over an input whose pixels are
// `spacing` apart.

ivec2 window_corner(ivec2 output_pixel) { return output_pixel * stride - padding; }

// False for a tap in the padding, or between two pixels.
bool input_pixel(ivec2 corner, ivec2 tap, out ivec2 pixel) {
  ivec2 spaced = corner + tap * dilation;
  pixel = ivec2(uvec2(spaced) / uvec2(spacing));
  return all(bvec4(lessThan(uvec2(pixel), uvec2(size)), equal(pixel * spacing, spaced)));
}

// The prepacked weights of one tap and one input channel, for four output channels of a group.
int weight_texel_address(ivec2 tap, int input_channel, int output_channel, int group) {
  ivec4 within = ivec4(0, input_channel & 3, tap);
  return weight_address(Index(within, ivec4(input_channel >> 2, output_channel >> 2, group, 0)));
}
