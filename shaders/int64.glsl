// 64-bit integers as two words, the low one in x, for a device without shaderInt64. The host puts
// a call of one of these in the place of each operation in the compiled shader (int64.py).

ivec2 int64_from_int(const int a) { return ivec2(a, a >> 31); }
int int64_to_int(const ivec2 a) { return a.x; }
ivec2 int64_select(const bool condition, const ivec2 a, const ivec2 b) { return condition ? a : b; }
ivec2 int64_not(const ivec2 a) { return ~a; }
ivec2 int64_and(const ivec2 a, const ivec2 b) { return a & b; }
ivec2 int64_or(const ivec2 a, const ivec2 b) { return a | b; }
ivec2 int64_xor(const ivec2 a, const ivec2 b) { return a ^ b; }

// A shift by 32 is undefined, hence the two steps.
ivec2 int64_shift_right(const ivec2 a, const int count) {
  if (count >= 32) return int64_from_int(a.y >> (count - 32));
  return ivec2(int(uint(a.x) >> count) | a.y << 1 << (31 - count), a.y >> count);
}

bool int64_equal(const ivec2 a, const ivec2 b) { return a == b; }
bool int64_unequal(const ivec2 a, const ivec2 b) { return a != b; }
bool int64_less(const ivec2 a, const ivec2 b) { return a.y != b.y ? a.y < b.y : uint(a.x) < uint(b.x); }
bool int64_greater(const ivec2 a, const ivec2 b) { return int64_less(b, a); }
bool int64_at_most(const ivec2 a, const ivec2 b) { return !int64_less(b, a); }
bool int64_at_least(const ivec2 a, const ivec2 b) { return !int64_less(a, b); }
ivec2 int64_min(const ivec2 a, const ivec2 b) { return int64_less(a, b) ? a : b; }
ivec2 int64_max(const ivec2 a, const ivec2 b) { return int64_less(a, b) ? b : a; }
ivec2 int64_sign(const ivec2 a) { return int64_from_int(a.y < 0 ? -1 : int(a != ivec2(0))); }

ivec2 int64_add(const ivec2 a, const ivec2 b) { return a + b + ivec2(0, uint(a.x + b.x) < uint(a.x)); }
ivec2 int64_subtract(const ivec2 a, const ivec2 b) { return a - b - ivec2(0, uint(a.x) < uint(b.x)); }
ivec2 int64_negate(const ivec2 a) { return int64_subtract(ivec2(0), a); }
ivec2 int64_negate_if(const bool condition, const ivec2 a) { return condition ? int64_negate(a) : a; }

ivec2 int64_multiply(const ivec2 a, const ivec2 b) {
  uint high, low;
  umulExtended(uint(a.x), uint(b.x), high, low);
  return ivec2(low, int(high) + a.x * b.y + a.y * b.x);
}

// Long division, a bit at a time. The quotient's bits take the place of the dividend's.
ivec2 int64_divide_unsigned(const ivec2 a, const ivec2 b) {
  if ((a.y | b.y) == 0) return ivec2(uint(a.x) / uint(b.x), 0);
  const ivec2 TOP_BIT = ivec2(0, 1 << 31);
  ivec2 bits = a, rest = ivec2(0);
  [[dont_unroll]] for (int i = 0; i < 64; ++i) {
    rest = int64_add(rest, rest) | ivec2(bits.y < 0, 0);
    bool fits = int64_at_least(rest ^ TOP_BIT, b ^ TOP_BIT);
    rest = fits ? int64_subtract(rest, b) : rest;
    bits = int64_add(bits, bits) | ivec2(fits, 0);
  }
  return bits;
}

ivec2 int64_divide(const ivec2 a, const ivec2 b) {
  ivec2 size = int64_divide_unsigned(int64_negate_if(a.y < 0, a), int64_negate_if(b.y < 0, b));
  return int64_negate_if((a.y ^ b.y) < 0, size);
}

// The top 32 bits are converted. The lowest of them stands for all that follow, so it rounds once.
float int64_to_float(const ivec2 a) {
  uvec2 size = uvec2(int64_negate_if(a.y < 0, a));
  int shift = findMSB(size.y) + 1;
  uint top = size.x;
  if (shift > 0) top = size.y << (32 - shift) | size.x >> 1 >> (shift - 1) | uint(size.x << (32 - shift) != 0u);
  return float(top) * intBitsToFloat((127 + shift) << 23) * (a.y < 0 ? -1.0 : 1.0);
}

ivec2 int64_from_float(const float x) {
  const float WORD = 4294967296.0;
  float high = floor(abs(x) * (1.0 / WORD));
  return int64_negate_if(x < 0.0, ivec2(uint(abs(x) - high * WORD), uint(high)));
}

// The compiler would drop a function that the source never calls.
bool int64_keep() {
  ivec2 a = ivec2(1);
  if (false) {
    a = int64_or(int64_and(int64_not(a), a), int64_xor(a, int64_shift_right(a, int64_to_int(a))));
    a = int64_min(int64_max(int64_sign(a), int64_multiply(a, a)), int64_divide(a, a));
    a = int64_select(int64_equal(a, a) || int64_unequal(a, a), a, int64_from_float(int64_to_float(a)));
    return int64_greater(a, a) || int64_at_most(a, a);
  }
  return false;
}
bool int64_kept = int64_keep();
