// The float ops, with PyTorch's answers wherever GLSL's are undefined or lose a NaN.

const float PI = 3.14159265358979;
const float LN2 = 0.693147180559945;
const float SMALLEST_NORMAL = 1.17549435e-38;

bool has_sign_bit(float x) { return floatBitsToInt(x) < 0; }
// Not by merging bits: with AVX-512, lavapipe's LLVM 15 can swap that instruction's operands.
float with_sign_of(float x, float size) { return has_sign_bit(x) ? -abs(size) : abs(size); }
float unless_nan(float x, float result) { return is_nan(x) ? x : result; }

float op_add(float a, float b) { return a + b; }
float op_sub(float a, float b) { return a - b; }
float op_mul(float a, float b) { return a * b; }

// Vulkan promises a quotient only while the divisor's reciprocal is a normal number.
float op_div(float a, float b) {
  precise float scale = abs(b) > 8.0e37 ? 0.25 : 1.0;
  precise float top = a * scale, bottom = b * scale;
  return top / bottom;
}

float op_minimum(float a, float b) { return unless_nan(a, unless_nan(b, min(a, b))); }
float op_maximum(float a, float b) { return unless_nan(a, unless_nan(b, max(a, b))); }
float op_clamp(float x, float low, float high) { return op_minimum(op_maximum(x, low), high); }

bool ordered(float a, float b) { return !is_nan(a) && !is_nan(b); }
bool op_eq(float a, float b) { return ordered(a, b) && a == b; }
bool op_ne(float a, float b) { return !op_eq(a, b); }
bool op_lt(float a, float b) { return ordered(a, b) && a < b; }
bool op_le(float a, float b) { return ordered(a, b) && a <= b; }
bool op_gt(float a, float b) { return op_lt(b, a); }
bool op_ge(float a, float b) { return op_le(b, a); }
bool op_isnan(float x) { return is_nan(x); }
bool op_isinf(float x) { return is_inf(x); }

float op_abs(float x) { return abs(x); }
float op_neg(float x) { return -x; }
float op_sign(float x) { return is_nan(x) ? 0.0 : sign(x); }
// Float controls do not oblige these built-ins to keep a NaN or an infinity.
float op_floor(float x) { return is_finite(x) ? floor(x) : x; }
float op_ceil(float x) { return is_finite(x) ? ceil(x) : x; }
float op_round(float x) { return is_finite(x) ? roundEven(x) : x; }
float op_trunc(float x) { return is_finite(x) ? trunc(x) : x; }
float op_reciprocal(float x) { return op_div(1.0, x); }
float op_sqrt(float x) { return op_ge(x, 0.0) ? sqrt(x) : NAN; }
float op_rsqrt(float x) {
  if (x == 0.0) return unless_nan(x, with_sign_of(x, INFINITY));
  return op_gt(x, 0.0) ? (is_inf(x) ? 0.0 : inversesqrt(x)) : NAN;
}

float op_exp(float x) { return unless_nan(x, x > 88.73 ? INFINITY : x < -104.0 ? 0.0 : exp(x)); }
float op_exp2(float x) { return unless_nan(x, x >= 128.0 ? INFINITY : x < -150.0 ? 0.0 : exp2(x)); }

float op_log2(float x) {
  if (!op_ge(x, 0.0)) return NAN;
  return x < SMALLEST_NORMAL ? -INFINITY : is_inf(x) ? x : log2(x);
}
float op_log(float x) { return op_log2(x) * LN2; }
float op_log10(float x) { return op_log2(x) * 0.301029995663981; }

// Near zero these two use their series, since the built-ins are only absolutely accurate there.
float op_expm1(float x) {
  if (!op_lt(abs(x), 0.125)) return op_exp(x) - 1.0;
  return x + x * x / 2.0 * (1.0 + x / 3.0 * (1.0 + x / 4.0 * (1.0 + x / 5.0)));
}
float op_log1p(float x) {
  if (!op_lt(abs(x), 0.25)) return op_log(1.0 + x);
  float half_ratio = 1.0 / (1.0 + 0.5 * x);
  float square = 0.25 * x * x * half_ratio * half_ratio;
  return x * half_ratio * (1.0 + square * (1.0 / 3.0 + square * (0.2 + square / 7.0)));
}

// exp(|x|) / 2, in two steps where exp alone would overflow.
float half_exp(float x) {
  if (op_lt(abs(x), 80.0)) return 0.5 * exp(abs(x));
  precise float root = op_exp(0.5 * abs(x));
  precise float result = (0.5 * root) * root;
  return result;
}
float op_cosh(float x) {
  float rising = half_exp(x);
  return rising + 0.25 / min(rising, 1e30);
}
float op_sinh(float x) {
  if (!op_lt(abs(x), 20.0)) return with_sign_of(x, half_exp(x));
  float grown = op_expm1(abs(x));
  return with_sign_of(x, 0.5 * (grown + grown / (grown + 1.0)));
}
float op_tanh(float x) {
  float grown = op_expm1(2.0 * min(abs(x), 20.0));
  return unless_nan(x, with_sign_of(x, grown / (grown + 2.0)));
}
float op_asinh(float x) {
  float size = abs(x), square = x * x;
  if (!op_lt(size, 1e9)) return with_sign_of(x, op_log(size) + LN2);
  return with_sign_of(x, op_log1p(size + square / (1.0 + sqrt(1.0 + square))));
}
float op_acosh(float x) {
  if (!op_ge(x, 1.0)) return NAN;
  precise float excess = x - 1.0;
  return x > 1e9 ? op_log(x) + LN2 : op_log1p(excess + sqrt(excess * (x + 1.0)));
}
float op_atanh(float x) {
  if (!op_lt(abs(x), 1.0)) return op_eq(abs(x), 1.0) ? with_sign_of(x, INFINITY) : NAN;
  return with_sign_of(x, 0.5 * op_log1p(2.0 * abs(x) / (1.0 - abs(x))));
}

// An equal angle in [-pi, pi], the only range where Vulkan bounds sin and cos. The significand is
// multiplied by just those bits of 1 / (2 pi) that give the fraction of a turn.
float wrap_angle(float x) {
  if (!is_finite(x) || abs(x) <= PI) return x;
  const uint TURN[] = {0u, 0x28be60dbu, 0x9391054au, 0x7f09d5f4u, 0x7d4d3770u, 0x36d8a566u, 0x4f10e410u};
  uint bits = floatBitsToUint(abs(x));
  uint significand = (bits & 0x7fffffu) | 0x800000u;
  uint start = (bits >> 23) - 118u, word = start >> 5, shift = start & 31u;
  uvec2 window = (uvec2(TURN[word], TURN[word + 1u]) << shift) |
                 (uvec2(TURN[word + 1u], TURN[word + 2u]) >> 1 >> (31u - shift));
  uint carry, rest;
  umulExtended(significand, window.y, carry, rest);
  return sign(x) * float(int(significand * window.x + carry)) * (PI / 2147483648.0);
}
float op_sin(float x) { return is_finite(x) ? sin(wrap_angle(x)) : NAN; }
float op_cos(float x) { return is_finite(x) ? cos(wrap_angle(x)) : NAN; }
float op_tan(float x) {
  float cosine = op_cos(x);
  return op_sin(x) / (cosine == 0.0 ? 4.4e-8 : cosine);
}

float op_atan2(float y, float x) {
  if (!ordered(y, x)) return NAN;
  float low = min(abs(y), abs(x)), high = max(abs(y), abs(x));
  float ratio = low == high ? sign(low) : op_div(low, high);
  float angle = ratio < 0.03125 ? ratio - ratio * ratio * ratio / 3.0 : atan(ratio);
  if (abs(y) > abs(x)) angle = PI / 2.0 - angle;
  return with_sign_of(y, has_sign_bit(x) ? PI - angle : angle);
}
float op_atan(float x) { return op_atan2(x, 1.0); }
float other_leg(float x) {
  precise float square = (1.0 - x) * (1.0 + x);
  return op_sqrt(square);
}
float op_asin(float x) { return op_atan2(x, other_leg(x)); }
float op_acos(float x) { return op_atan2(other_leg(x), x); }

// erfc(|x|) to 1.5e-7: Abramowitz and Stegun, formula 7.1.26.
float tail(float x) {
  float size = min(abs(x), 11.0);
  float t = 1.0 / (1.0 + 0.3275911 * size);
  float fit = 0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429)));
  return t * fit * op_exp(-size * size);
}
float op_erf(float x) {
  float square = x * x;
  if (op_lt(abs(x), 0.125)) return 1.12837916709551 * x * (1.0 - square / 3.0 + square * square / 10.0);
  return unless_nan(x, with_sign_of(x, 1.0 - tail(x)));
}

float op_relu(float x) { return unless_nan(x, max(x, 0.0)); }
float op_leaky_relu(float x, float slope) { return op_gt(x, 0.0) ? x : x * slope; }
float op_sigmoid(float x) {
  float small = op_exp(-abs(x));
  return (x < 0.0 ? small : 1.0) / (1.0 + small);
}
float op_silu(float x) { return x * op_sigmoid(x); }
float op_hardsigmoid(float x) { return op_clamp(x + 3.0, 0.0, 6.0) / 6.0; }
float op_hardswish(float x) { return x >= 3.0 ? x : x * op_hardsigmoid(x); }
float op_gelu(float x) {
  float beyond = 0.5 * tail(x * 0.707106781186548);
  return x * (x < 0.0 ? beyond : 1.0 - beyond);
}
float op_gelu_tanh(float x) {
  float near = clamp(x, -20.0, 20.0);
  return x * op_sigmoid(1.59576912160573 * (near + 0.044715 * near * near * near));
}

// A power of two that keeps any remainder by b clear of the subnormals, which may be flushed.
float lift(float b) { return abs(b) < 1e-18 ? 1152921504606846976.0 : 1.0; }

// fmod(a, b) * lift(b), exactly: by long division of the significands. GLSL's mod loses all the
// digits of a large quotient.
float lifted_rest(float a, float b) {
  if (!is_finite(a) || is_nan(b) || abs(b) < SMALLEST_NORMAL) return NAN;
  if (abs(a) < abs(b)) return a * lift(b);
  uvec2 bits = floatBitsToUint(abs(vec2(a, b)));
  uvec2 significands = (bits & 0x7fffffu) | 0x800000u;
  ivec2 exponents = ivec2(bits >> 23);
  uint rest = significands.x % significands.y;
  for (int left = exponents.x - exponents.y; left > 0; left -= 8) {
    rest = (rest << min(left, 8)) % significands.y;
  }
  precise float unit = intBitsToFloat(exponents.y << 23) * lift(b) * (1.0 / 8388608.0);
  return with_sign_of(a, float(rest) * unit);
}
bool rounds_down(float rest, float b) { return rest != 0.0 && has_sign_bit(rest) != has_sign_bit(b); }
float unlifted(float x, float b) { return abs(b) < 1e-18 ? x * (1.0 / 1152921504606846976.0) : x; }

float op_fmod(float a, float b) { return unlifted(lifted_rest(a, b), b); }
float op_remainder(float a, float b) {
  float rest = lifted_rest(a, b);
  return unlifted(rounds_down(rest, b) ? rest + b * lift(b) : rest, b);
}
// From the exact remainder, so that an inexact division cannot cross a whole number.
float whole_quotient(float a, float b, float rest) { return roundEven(op_div(a * lift(b) - rest, b * lift(b))); }
float op_floor_divide(float a, float b) {
  if (abs(b) < SMALLEST_NORMAL) return a / b;
  float rest = lifted_rest(a, b);
  return whole_quotient(a, b, rest) - float(rounds_down(rest, b));
}
float op_div_trunc(float a, float b) {
  float rest = lifted_rest(a, b);
  if (is_nan(rest)) return op_div(a, b);
  return trunc(whole_quotient(a, b, rest) + op_div(rest, b * lift(b)));
}

float op_pow(float a, float b) {
  if (op_eq(b, 0.0) || op_eq(a, 1.0)) return 1.0;
  if (op_eq(b, 2.0)) return a * a;
  if (op_eq(b, 3.0)) return a * a * a;
  bool whole = trunc(b) == b;
  if (!ordered(a, b) || (a < 0.0 && !whole && !is_inf(a))) return NAN;
  float size = abs(a) == 1.0 ? 1.0 : op_exp2(b * op_log2(abs(a)));
  bool odd = whole && abs(b) < 16777216.0 && (int(b) & 1) != 0;
  return odd ? with_sign_of(a, size) : size;
}
