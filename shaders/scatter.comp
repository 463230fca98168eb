// One invocation for each of `indices`, acting on the element of the buffer y that it points to.
// With ADD it adds the source's element there. Otherwise it leaves its own place along `axis`,
// plus one, and the highest wins: scatter_pick.comp then fetches the winners.

#include "status.glsl"

#if ADD
void add_to(int address, y_Lane value) {
  y_AT(address) {
#if y_IS_FLOAT
    uint seen = 0u, expected;
    do {
      expected = seen;
      seen = atomicCompSwap(y_words[page].items[at], expected, floatBitsToUint(uintBitsToFloat(expected) + value));
    } while (seen != expected);
#elif y_DTYPE == INT64
    uvec2 halves = uvec2(unpackInt2x32(value));
    uint before = atomicAdd(y_words[page].items[2 * at], halves.x);
    atomicAdd(y_words[page].items[2 * at + 1], halves.y + uint(before + halves.x < before));
#else
    atomicAdd(y_words[page].items[at], uint(value));
#endif
  }
}
#endif

void main() {
  int number = invocation_number();
  if (number >= space.total) return;
  Index index = locate(space, number);
  indices_Lane place = indices_element(indices_address(index));
  if (place < 0 || place >= size) {
    fail();
    return;
  }
  int target = y_address(moved(index, axis, int(place) - inner(index, axis)));
#if ADD
  add_to(target, source_element(source_address(index)));
#else
  y_AT(target) atomicMax(y_words[page].items[at], uint(inner(index, axis) + 1));
#endif
}
