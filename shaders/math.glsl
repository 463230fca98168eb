// The scalar ops for the dtype of the tensor `x`, whose lane type becomes T and texel type T4.

#define T x_Lane
#define T4 x_Texel

#if x_IS_FLOAT
#include "float_math.glsl"
#define LOWEST (-INFINITY)
#define HIGHEST INFINITY
#else
#if x_DTYPE == INT64
#define U uint64_t
#define HIGHEST 0x7fffffffffffffffl
#else
#define U uint
#define HIGHEST 0x7fffffff
#endif
#define LOWEST (-HIGHEST - 1)
#include "integer_math.glsl"
bool is_nan(T x) { return false; }
#endif

// A scalar function of two arguments, in each lane.
#define LANES(Type, f, a, b) Type(f(a.x, b.x), f(a.y, b.y), f(a.z, b.z), f(a.w, b.w))
