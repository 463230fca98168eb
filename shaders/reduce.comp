// y = the sum, maximum or minimum of each row of x.
//   centre       if present, sum the squares of the distances from it
//   FIND         give the first place along `axis` at which x equals centre
//   chunk_steps  a long row is cut into chunks of this many steps, counted along chunk_axis of y

#include "math.glsl"

#if FIND
#define Sum ivec4
Sum combine(Sum a, Sum b) { return min(a, b); }
Sum neutral() { return Sum(0x7fffffff); }
bool same(T a, T b) { return op_eq(a, b) || (is_nan(a) && is_nan(b)); }

Sum terms(T4 values, T4 wanted, Index index) {
  ivec4 places = inner(index, axis) + ivec4(0, 1, 2, 3) * lanes_reduced;
  return mix(neutral(), places, LANES(bvec4, same, values, wanted));
}
#else
#define Sum T4
#define CASE(number, name) case number: return LANES(Sum, op_##name, a, b);
Sum combine(Sum a, Sum b) {
  switch (op) { op_CASES }
  return a;
}
Sum neutral() { return Sum(op == op_add_NUMBER ? T(0) : op == op_maximum_NUMBER ? LOWEST : HIGHEST); }

Sum terms(T4 values, T4 middle, Index index) {
  return centre_present() ? (values - middle) * (values - middle) : values;
}
#endif

#include "rows.glsl"

void main() {
  Index start = row_start();
  int first = inner(start, chunk_axis) * chunk_steps;
  int end = min(first + chunk_steps, steps_end());
  int kept_lanes = lanes_reduced != 0 ? 1 : lanes_at(start);
  T4 middle = centre_read(start, kept_lanes);
  if (lanes_reduced != 0) middle = middle.xxxx;
  Sum partial = neutral();
  for (int step = first + sharer(); step < end; step += sharers) {
    Index index = row_step(start, step);
    int count = lanes_at(index);
    partial = combine(partial, mix(neutral(), terms(x_read(index, count), middle, index), lanes_below(count)));
  }
  y_Texel result = y_Texel(across_row(partial));
#if y_IS_FLOAT
  if (divisor != 1.0) result /= divisor;
#endif
  if (sharer() == 0 && row_number() < kept.total) y_store(y_address(start), kept_lanes, result);
}
