// y = x, except where scatter.comp left a winner: a place in the source along `axis`, plus one.

#include "each.glsl"

y_Texel compute(Index index, int count) {
  int winner = winners_element(winners_address(index));
  if (winner == 0) return x_read(index, count);
  return source_read(moved(index, axis, winner - 1 - inner(index, axis)), count);
}
