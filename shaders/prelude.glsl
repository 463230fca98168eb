// The start of every shader. The host then adds the parameters, indexing.glsl, and tensor.glsl
// once for each tensor. `texeltwin source` prints the whole text that results.

#extension GL_EXT_control_flow_attributes : require
#extension GL_EXT_samplerless_texture_functions : require
#if USES_INT64
#extension GL_EXT_shader_explicit_arithmetic_types_int64 : require
#endif
#if HAS_16BIT_STORAGE
#extension GL_EXT_shader_16bit_storage : require
#endif
#if HAS_8BIT_STORAGE
#extension GL_EXT_shader_8bit_storage : require
#endif
#if HAS_FLOAT16 || defined(COOPERATIVE)
#extension GL_EXT_shader_explicit_arithmetic_types_float16 : require
#endif
#ifdef COOPERATIVE
#extension GL_KHR_cooperative_matrix : require
#extension GL_KHR_memory_scope_semantics : require
#extension GL_KHR_shader_subgroup_basic : require
#endif

layout(local_size_x = WORKGROUP) in;

// A generic kernel keeps its loops, which keeps it small and quick to compile.
#if SPECIALIZED
#define UNROLL [[unroll]]
#else
#define UNROLL [[dont_unroll]]
#endif

// SPARE_ELEMENTS lengthens a thread's arrays, where that keeps them out of registers. It is mostly 0.

// One integer for each of up to eight dims, from the last: width, height, channels, batch, ...
struct Index {
  ivec4 low;
  ivec4 high;
};

// A box of indices, numbered from 0 to total - 1. `locate` turns a number into its index.
struct Space {
  Index divisors;
  Index counts;
  int total;
};

// How a kernel reads or writes one tensor. The host takes its layout from this definition.
struct Access {
  Index strides;
  ivec3 shifts;         // With `masks`, the bit fields of a texel's x, y and z in an address.
  int storage;
  ivec3 masks;
  int offset;           // The address of the first element.
  int lane_stride;      // Between the addresses of the four lanes that are read or written together.
  int aligned;          // Whether those four are always one texel.
  int poisons_padding;  // Whether a store fills unused lanes with poison, in place of zero.
  int last;             // The highest address that may be read, which in a texture is its far corner.
  ivec2 literal;        // The bits of the number that takes the place of a LITERAL tensor.
};

#define INFINITY uintBitsToFloat(0x7f800000u)
#define NAN uintBitsToFloat(0x7fc00000u)

// By bits, since a compiler may assume that floats are never NaN or infinite.
bool is_nan(float x) { return (floatBitsToInt(x) & 0x7fffffff) > 0x7f800000; }
bool is_inf(float x) { return (floatBitsToInt(x) & 0x7fffffff) == 0x7f800000; }
bool is_finite(float x) { return (floatBitsToInt(x) & 0x7fffffff) < 0x7f800000; }
bvec4 is_nan(vec4 x) { return greaterThan(floatBitsToInt(x) & 0x7fffffff, ivec4(0x7f800000)); }

// From 2^16 on, an infinity. On a GPU, scaling by 2^112 and back costs less than a test.
vec4 overflow_like_half(vec4 x) {
  precise vec4 result = x * uintBitsToFloat(0x77800000u) * uintBitsToFloat(0x07800000u);
  return result;
}

// To the nearest fp16 value, ties to even. A device's own conversion may truncate or saturate.
// Adding a power of two that is 2^13 times as large pushes out the digits that fp16 lacks.
vec4 round_to_half(vec4 x) {
  uvec4 bits = floatBitsToUint(x);
  vec4 large = uintBitsToFloat(clamp(bits & 0x7f800000u, 0x38800000u, 0x47800000u)) * 8192.0;
  precise vec4 rounded = (abs(x) + large) - large;
  return uintBitsToFloat(floatBitsToUint(overflow_like_half(rounded)) | (bits & 0x80000000u));
}

// The bits of four values that fp16 holds exactly. Vulkan promises nothing of packHalf2x16 for a
// NaN or an infinity, but does of a conversion under float controls.
uvec2 pack_halves(vec4 x) {
#if HAS_FLOAT16
  return uvec2(packFloat2x16(f16vec2(x.xy)), packFloat2x16(f16vec2(x.zw)));
#else
  uvec4 bits = floatBitsToUint(x), size = bits & 0x7fffffffu;
  uvec4 normal = min((size >> 13) - (112u << 10), 0x7c00u) | uvec4(is_nan(x)) << 9;
  // Beside 0.5, a float's last digit is worth the least fp16 subnormal.
  uvec4 subnormal = floatBitsToUint(abs(x) + 0.5) & 0x3ffu;
  uvec4 halves = mix(normal, subnormal, lessThan(size, uvec4(0x38800000u))) | (bits >> 16 & 0x8000u);
  return halves.xz | halves.yw << 16;
#endif
}
