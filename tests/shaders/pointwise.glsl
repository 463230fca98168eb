#version 450 core
layout(set = 0, binding = 0, rgba32f) uniform writeonly image3D t_out;
layout(set = 0, binding = 1) uniform sampler3D t_in;
layout(set = 0, binding = 2) uniform sampler2D t_kernel;
layout(set = 0, binding = 3) uniform sampler2D t_bias;
layout(set = 0, binding = 4) uniform LimitsUBO { ivec3 out_limits; int in_texels; };
layout(local_size_x_id = 0, local_size_y_id = 1, local_size_z_id = 2) in;

void main() {
  const ivec3 pos = ivec3(gl_GlobalInvocationID);
  if (any(greaterThanEqual(pos, out_limits))) return;
  vec4 total = texelFetch(t_bias, ivec2(pos.z, 0), 0);
  for (int c = 0; c < 4 * in_texels; c++) {
    float x = texelFetch(t_in, ivec3(pos.xy, c / 4), 0)[c % 4];
    total += x * texelFetch(t_kernel, ivec2(c, pos.z), 0);
  }
  imageStore(t_out, pos, total);
}
