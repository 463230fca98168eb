// y = the sum, maximum or minimum of each row of x, over `divisor`. With `measure`, that result is
// only the row's centre. Then y is the sum of squared distances from the mean (for a variance), or
// the first place along `axis` that holds the extreme (for argmax and argmin).
// A long row is cut into chunks of chunk_texels, counted along chunk_axis of y. Then no workgroup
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
#include "passes.glsl"

const int NOWHERE = 1 << 30;

// Places are compared as T. Positive floats are in the order of their bits.
#if x_IS_FLOAT
Sum as_sum(ivec4 places) { return intBitsToFloat(places + 0x800000); }
ivec4 as_places(Sum sum) { return floatBitsToInt(sum) - 0x800000; }
#else
Sum as_sum(ivec4 places) { return Sum(places); }
ivec4 as_places(Sum sum) { return ivec4(sum); }
#endif

bool same(T a, T b) { return op_eq(a, b) || (is_nan(a) && is_nan(b)); }
bool beats(T a, T b) { return !is_nan(b) && (is_nan(a) || (op == op_maximum_NUMBER ? a > b : a < b)); }

void main() {
  begin_row(inner(row_start(), chunk_axis) * chunk_texels, chunk_texels);
  int kept_lanes = lanes_reduced != 0 ? 1 : lanes_at(start);
  bool finds = measure != 0 && op != op_add_NUMBER, squares = measure != 0 && !finds;
  Sum middle = centre_read(start, kept_lanes), partial, result;
  if (lanes_reduced != 0) middle = middle.xxxx;
  ivec4 places = ivec4(NOWHERE);
  UNROLL for (int pass = int(squares && centre_present()); pass <= int(squares); ++pass) {
    partial = neutral();
    EACH_ITERATION {
      int count = lanes_of(iteration);
      T4 values = values_of(iteration);
      if (pass == 1) values = (values - middle) * (values - middle);
      values = mix(neutral(), values, lanes_below(count));
      if (finds) {
        ivec4 here = inner(index_of(iteration), axis) + ivec4(0, 1, 2, 3) * lanes_reduced;
        bvec4 takes = mix(LANES(bvec4, beats, values, partial), lanes_below(count), equal(places, ivec4(NOWHERE)));
        places = mix(places, here, takes);
        partial = mix(partial, values, takes);
      } else {
        partial = combine(partial, values);
      }
    }
    result = across_row(partial);
#if x_IS_FLOAT
    float by = pass < int(squares) ? row_size : divisor;
    if (by != 1.0) result /= by;
#endif
    if (!centre_present()) middle = result;
  }
  if (finds) {
    combiner = op_minimum_NUMBER;
    places = as_places(across_row(as_sum(mix(ivec4(NOWHERE), places, LANES(bvec4, same, partial, middle)))));
  }
  if (thread_in_row() == 0 && row_number() < kept.total) {
    y_store(y_address(start), kept_lanes, finds ? y_Texel(places) : y_Texel(result));
  }
}
