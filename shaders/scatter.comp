// One thread for each of `indices`, acting on the element of the buffer y that it points to.
// With ADD it adds the source's element there. Otherwise it leaves its own place along `axis`,
// plus one, and the highest wins: scatter_pick.comp then fetches the winners.

#include "status.glsl"

#if ADD
void add_to(int address, y_Lane value) {
  uint seen = 0u;
#if y_IS_FLOAT
#define SWAP(item) seen = atomicCompSwap(item, expected, floatBitsToUint(uintBitsToFloat(expected) + value))
  uint expected;
  do {
    expected = seen;
    y_AT(SWAP, y_words, address, 4)
  } while (seen != expected);
#else
#define INCREASE(item) seen = atomicAdd(item, amount)
  uint amount = uint(int(value));
  y_AT(INCREASE, y_words, address * (y_BYTES / 4), 4)
#if y_DTYPE == INT64
  amount = uint(unpackInt2x32(value).y) + uint(seen + amount < seen);
  y_AT(INCREASE, y_words, 2 * address + 1, 4)
#endif
#endif
}
#endif

void main() {
  int number = thread_number();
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
#define VOTE(item) atomicMax(item, uint(inner(index, axis) + 1))
  y_AT(VOTE, y_words, target, 4)
#endif
}
