// y = (codes - zeros) * scales, where `group_size` columns share a scale and a zero.

#include "each.glsl"

y_Texel compute(Index index, int count) {
  int column = index.low.x;
  Index byte = index, group = index;
  byte.low.x = nibbles != 0 ? column >> 1 : column;
  group.low.x = column / group_size;
  ivec4 levels = codes_read(byte, count);
  if (nibbles != 0) levels = (levels >> 4 * (column & 1)) & 15;
  if (signed_nibbles != 0) levels = bitfieldExtract(levels, 0, 4);
  precise vec4 centred = vec4(levels) - zeros_read(group, count);
  return centred * scales_read(group, count);
}
