// y = x @ other, with the lanes of x along the depth and those of y along the columns. `other` has
// its lanes along the columns too, unless `other_by_depth`.

#include "epilogue.glsl"

#define Row int
struct KStep {
  int depth;
  int count;
  int other_start;
};

Index element_of(int batch, int row, int column) {
  Index index = locate(batch_space, batch);
  index.low.xy = ivec2(column, row);
  return index;
}

Row row_at(int batch, int row) { return x_address(element_of(batch, row, 0)); }

KStep k_step_at(int batch, int number) {
  return KStep(4 * number, lanes_within(depth, 4 * number), other_address(element_of(batch, 4 * number, 0)));
}

bool is_inside(Row row, KStep k_step) { return true; }

int left_address(Row row, KStep k_step) { return row + k_step.depth * x_access.strides.low.x; }

mat4 right(KStep k_step, int column) {
  ivec2 strides = other_access.strides.low.xy;
  int width = lanes_within(columns, column);
  int vectors = other_by_depth != 0 ? width : k_step.count, count = other_by_depth != 0 ? k_step.count : width;
  int stride = other_by_depth != 0 ? strides.x : strides.y;
  mat4 block;
  UNROLL for (int i = 0; i < 4; ++i) {
    vec4 vector = other_load(k_step.other_start + column * strides.x + min(i, vectors - 1) * stride, count);
    block[i] = i < vectors ? vector : vec4(0);
  }
  return other_by_depth != 0 ? transpose(block) : block;
}

#if WIDE
uvec4 right_eight(KStep k_step, int element, int column) {
  return other_eight(k_step.other_start + element * other_access.strides.low.y + column);
}
#endif

void finish(int batch, int row, int column, vec4 sums) {
  Index index = element_of(batch, row, column);
  int count = lanes_within(columns, column);
  y_store(y_address(index), count, epilogue(sums, index, count));
}

#include "product.glsl"
