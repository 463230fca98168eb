// The integer ops, on T. Overflow wraps. Define T and its unsigned twin U first.

T op_add(T a, T b) { return a + b; }
T op_sub(T a, T b) { return a - b; }
T op_mul(T a, T b) { return a * b; }
T op_abs(T x) { return x < 0 ? -x : x; }
T op_neg(T x) { return -x; }
T op_sign(T x) { return sign(x); }
T op_minimum(T a, T b) { return min(a, b); }
T op_maximum(T a, T b) { return max(a, b); }
T op_clamp(T x, T low, T high) { return min(max(x, low), high); }
T op_relu(T x) { return max(x, T(0)); }
T op_bitwise_not(T x) { return ~x; }
T op_bitwise_and(T a, T b) { return a & b; }
T op_bitwise_or(T a, T b) { return a | b; }
T op_bitwise_xor(T a, T b) { return a ^ b; }

bool op_eq(T a, T b) { return a == b; }
bool op_ne(T a, T b) { return a != b; }
bool op_lt(T a, T b) { return a < b; }
bool op_le(T a, T b) { return a <= b; }
bool op_gt(T a, T b) { return a > b; }
bool op_ge(T a, T b) { return a >= b; }

#if CAN_FAIL
#include "status.glsl"

// On magnitudes, because Vulkan leaves the remainder of negative operands undefined.
T op_div_trunc(T a, T b) {
  if (b == 0) {
    fail();
    return T(0);
  }
  T size = T(U(op_abs(a)) / U(op_abs(b)));
  return (a < 0) != (b < 0) ? -size : size;
}
T op_fmod(T a, T b) { return a - op_div_trunc(a, b) * b; }
T op_floor_divide(T a, T b) {
  T quotient = op_div_trunc(a, b);
  return quotient * b != a && (a < 0) != (b < 0) ? quotient - 1 : quotient;
}
T op_remainder(T a, T b) { return a - op_floor_divide(a, b) * b; }
#endif

T op_pow(T a, T b) {
  if (b < 0) return op_abs(a) != 1 ? T(0) : (b & T(1)) != 0 ? a : T(1);
  T result = T(1);
  for (; b > 0; b >>= 1) {
    if ((b & T(1)) != 0) result *= a;
    a *= a;
  }
  return result;
}
