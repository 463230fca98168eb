// Index arithmetic. The words used throughout:
//   index     an element's coordinates in its tensor
//   address   where it is stored: an offset in a buffer, or bit fields for a texture
//   position  a texel's x, y and z
//   lane      one of the four elements of a texel
//   thread    a shader invocation

// Many workgroups are dispatched as several rows, so the last ones may lie past the work.
int workgroup_number() { return int(gl_WorkGroupID.y * gl_NumWorkGroups.x + gl_WorkGroupID.x); }
int thread_number() { return workgroup_number() * WORKGROUP + int(gl_LocalInvocationID.x); }

// One coordinate of this thread in its workgroup: its local number over `unit`, modulo `base`.
int digit(int unit, int base) { return int(gl_LocalInvocationID.x / uint(unit) % uint(base)); }

// The inner product. With strides it gives an offset, and with a unit Index one coordinate.
int inner(Index a, Index b) {
  ivec4 products = a.low * b.low + a.high * b.high;
  return products.x + products.y + products.z + products.w;
}

Index moved(Index index, Index direction, int distance) {
  return Index(index.low + direction.low * distance, index.high + direction.high * distance);
}

Index locate(Space space, int number) {
  uvec4 low = uint(number) / uvec4(space.divisors.low) % uvec4(space.counts.low);
  uvec4 high = uint(number) / uvec4(space.divisors.high) % uvec4(space.counts.high);
  return Index(ivec4(low), ivec4(high));
}

// For a space that counts in texels along `axis`: the index of a texel's first lane.
Index locate_texel(Space space, int number, Index axis) {
  Index index = locate(space, number);
  return moved(index, axis, 3 * inner(index, axis));
}

// How many of the four elements from `start` lie in a dim. The first test folds when compiled in.
int lanes_within(int size, int start) { return (size & 3) == 0 ? 4 : min(size - start, 4); }

bvec4 lanes_below(int count) { return lessThan(ivec4(0, 1, 2, 3), ivec4(count)); }

int lane_of(int address) { return address & 3; }

// The actions that X_AT, in tensor.glsl, applies to an item of a buffer.
#define LOAD(item) value = item
#define STORE(item) item = value

#if CHECKED
#define main unchecked_main
bool strayed = false;
#endif
