// The main function of a kernel that computes each texel of its output `y` by itself.
//   space           the texels of y
//   lane_axis       the dim that their lanes run along, and lane_size its length
//   lanes_together  the kernel does the same in every lane, so one call of `compute` serves all

// The elements from `index` on, of which `count` are wanted.
y_Texel compute(Index index, int count);

void main() {
  int number = thread_number();
  if (number >= space.total) return;
  Index index = locate_texel(space, number, lane_axis);
  int count = lanes_within(lane_size, inner(index, lane_axis));
  y_Texel texel = y_Texel(0);
  UNROLL for (int lane = 0; lane < (lanes_together != 0 ? 1 : 4); ++lane) {
    if (lane >= count) continue;
    y_Texel result = compute(moved(index, lane_axis, lane), lanes_together != 0 ? count : 1);
    if (lanes_together != 0) {
      texel = result;
    } else {
      texel[lane] = result.x;
    }
  }
  y_store(y_address(index), count, texel);
}
