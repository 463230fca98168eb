#version 450
// One workgroup for each element of a product, or each row of a softmax or an RMS norm.
// Macros plant the faults: END for where a sum stops, OPERAND and TOTAL for how values are narrowed.

layout(local_size_x = 32) in;
layout(binding = 0) writeonly buffer Y { float y[]; };
layout(binding = 1) readonly buffer X { float x[]; };
#if KIND == 0
layout(binding = 2) readonly buffer W { float w[]; };
#endif
layout(push_constant) uniform Sizes { int n; int columns; };

shared float partials[32];

float bits(float value, int fraction) { return uintBitsToFloat(floatBitsToUint(value) & ~0u << 23 - fraction); }

void main() {
  int lane = int(gl_LocalInvocationID.x), row = int(gl_WorkGroupID.y), column = int(gl_WorkGroupID.x);
  float total = 0.0;
  for (int i = lane; i < END; i += 32) {
    float v = x[row * n + i];
    v = OPERAND;
#if KIND == 0
    v = total + v * w[i * columns + column];
#elif KIND == 1
    v = total + exp(v);
#else
    v = total + v * v;
#endif
    total = TOTAL;
  }
  partials[lane] = total;
  barrier();
  total = 0.0;
  for (int i = 0; i < 32; ++i) total += partials[i];
#if KIND == 0
  if (lane == 0) y[row * columns + column] = total;
#else
  for (int i = lane; i < n; i += 32) {
    float v = x[row * n + i];
    y[row * n + i] = KIND == 1 ? exp(v) / total : v * inversesqrt(total / float(n) + 1e-5);
  }
#endif
}
