// Softmax, or its logarithm, over each row of x.

#include "softmax.glsl"

void emit(Index index, vec4 result) { y_store(y_address(index), lanes_at(index), result); }

void main() {
  begin_row(0, reduced.total);
  softmax();
}
