#version 450 core
#include "place.glslh"
layout(set = 0, binding = 0, FORMAT) uniform writeonly image3D t_out;
layout(set = 0, binding = 1) uniform sampler3D t_a;
layout(set = 0, binding = 2, FORMAT) uniform readonly image3D t_b;
struct Metadata { ivec3 limits; int hashed[2]; };
layout(set = 0, binding = 3) uniform MetadataUBO { float alpha; Metadata outp; };
layout(push_constant) uniform Block { int b_layout; } push;
layout(local_size_x_id = 0, local_size_y_id = 1, local_size_z_id = 2) in;
layout(constant_id = 3) const bool negate = false;

void main() {
  const ivec3 at = ivec3(gl_GlobalInvocationID);
  if (any(greaterThanEqual(at, LIMITS))) return;
  vec4 a = texelFetch(t_a, place(at, outp.hashed[1]), 0);
  vec4 b = imageLoad(t_b, place(at, push.b_layout));
  imageStore(t_out, place(at, outp.hashed[0]), a + alpha * (negate ? -b : b));
}
