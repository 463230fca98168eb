#include "softmax.glsl"

void give(Index index, vec4 result) { y_store(y_address(index), lanes_at(index), result); }

void main() {
  begin_row(0, reduced.total);
  softmax();
}
