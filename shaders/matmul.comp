// y = x @ other, for any layout of y and for integers. The lanes of y may run along any dim: the
// operand that does not have that dim repeats one element in all four.

#include "each.glsl"
#include "epilogue.glsl"

y_Texel compute(Index index, int count) {
  int row = x_address(index), column = other_address(index);
  T4 sums = T4(0);
  for (int k = 0; k < depth; ++k) {
    sums += x_load(row + k * x_k_stride, count) * other_load(column + k * other_k_stride, count);
  }
  return epilogue(sums, index, count);
}
