#version 450
layout(binding = 0) writeonly buffer Out { float y[]; };
layout(binding = 1) readonly buffer In { float x[]; };
layout(push_constant) uniform Block { int numel; };
layout(local_size_x = 16) in;

void main() {
  const int i = int(gl_GlobalInvocationID.x);
  if (i < numel) y[AT] = VALUE;
}
