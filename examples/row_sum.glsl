// The sum of each row of a width-packed texture, written as ExecuTorch writes its shaders.
#version 450 core

layout(set = 0, binding = 0, rgba32f) uniform highp restrict writeonly image3D t_out;
layout(set = 0, binding = 1) uniform highp sampler3D t_in;
layout(set = 0, binding = 2) uniform highp restrict readonly LimitsUBO { ivec3 out_limits; };
layout(push_constant) uniform restrict Block { ivec4 in_sizes; };
layout(local_size_x_id = 0, local_size_y_id = 1, local_size_z_id = 2) in;

void main() {
  const ivec3 pos = ivec3(gl_GlobalInvocationID);
  if (any(greaterThanEqual(pos, out_limits))) {
    return;
  }
  vec4 total = vec4(0);
  for (int x = 0; 4 * x < in_sizes.x; x++) {
    const vec4 texel = texelFetch(t_in, ivec3(x, pos.yz), 0);
    const bvec4 inside = lessThan(4 * x + ivec4(0, 1, 2, 3), in_sizes.xxxx);
#ifdef FAULTY
    total += texel * vec4(inside);  // A padding lane may hold NaN, and NaN times 0 is NaN.
#else
    total += mix(vec4(0), texel, inside);
#endif
  }
  imageStore(t_out, pos, vec4(total.x + total.y + total.z + total.w, 0, 0, 0));
}
