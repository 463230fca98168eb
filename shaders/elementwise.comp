// y = op(x), op(x, second) or op(x, second, third).

#include "each.glsl"
#include "math.glsl"

#if ARITY == 1
#define CASE(number, name) case number: return y_Lane(op_##name(a));
#elif ARITY == 2
#define CASE(number, name) case number: return y_Lane(op_##name(a, b));
#else
#define CASE(number, name) case number: return y_Lane(op_##name(a, b, c));
#endif

y_Lane apply(T a, T b, T c) {
  switch (op) { op_CASES }
  return y_Lane(0);
}

y_Texel compute(Index index, int count) {
  T4 a = x_read(index, count), b = a, c = a;
#if ARITY >= 2
  b = second_read(index, count);
#endif
#if ARITY == 3
  c = third_read(index, count);
#endif
  y_Texel result = y_Texel(0);
  UNROLL for (int lane = 0; lane < 4; ++lane) {
    if (lane < count) result[lane] = apply(a[lane], b[lane], c[lane]);
  }
  return result;
}
