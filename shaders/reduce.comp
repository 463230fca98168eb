// y = the sum, maximum or minimum of each row of x. With `measure`, that is only the row's centre,
// and y is the sum of squared distances from it, or the first place along `axis` that equals it.
// A long row is cut into chunks of chunk_steps, counted along chunk_axis of y. Then no workgroup
// sees a whole row, and the centre is an input.

#include "math.glsl"

int combiner = op;

#define Sum T4
Sum combine(Sum a, Sum b) {
  if (combiner == op_add_NUMBER) return a + b;
  return combiner == op_maximum_NUMBER ? LANES(Sum, op_maximum, a, b) : LANES(Sum, op_minimum, a, b);
}
Sum neutral() { return Sum(combiner == op_add_NUMBER ? T(0) : combiner == op_maximum_NUMBER ? LOWEST : HIGHEST); }

#include "rows.glsl"

// Places are compared as T. Positive floats are in the order of their bits.
#if x_IS_FLOAT
Sum as_sum(ivec4 places) { return intBitsToFloat(places + 0x800000); }
ivec4 as_places(Sum sum) { return floatBitsToInt(sum) - 0x800000; }
#else
Sum as_sum(ivec4 places) { return Sum(places); }
ivec4 as_places(Sum sum) { return ivec4(sum); }
#endif

bool same(T a, T b) { return op_eq(a, b) || (is_nan(a) && is_nan(b)); }

Sum measured(T4 values, T4 middle, Index index) {
  if (op == op_add_NUMBER) return (values - middle) * (values - middle);
  ivec4 places = inner(index, axis) + ivec4(0, 1, 2, 3) * lanes_reduced;
  return mix(as_sum(ivec4(1 << 30)), as_sum(places), LANES(bvec4, same, values, middle));
}

void main() {
  Index start = row_start();
  int first = inner(start, chunk_axis) * chunk_steps;
  int end = min(first + chunk_steps, steps_end());
  int kept_lanes = lanes_reduced != 0 ? 1 : lanes_at(start);
  Sum result = centre_read(start, kept_lanes);
  if (lanes_reduced != 0) result = result.xxxx;
  UNROLL for (int pass = centre_present() ? 1 : 0; pass <= measure; ++pass) {
    if (pass == 1 && op != op_add_NUMBER) combiner = op_minimum_NUMBER;
    Sum partial = neutral();
    for (int step = first + sharer(); step < end; step += sharers) {
      Index index = row_step(start, step);
      int count = lanes_at(index);
      T4 values = x_read(index, count);
      if (pass == 1) values = measured(values, result, index);
      partial = combine(partial, mix(neutral(), values, lanes_below(count)));
    }
    result = across_row(partial);
#if x_IS_FLOAT
    float by = pass < measure ? row_size : divisor;
    if (op == op_add_NUMBER && by != 1.0) result /= by;
#endif
  }
  if (sharer() == 0 && row_number() < kept.total) {
    y_store(y_address(start), kept_lanes, measure != 0 && op != op_add_NUMBER ? y_Texel(as_places(result)) : y_Texel(result));
  }
}
