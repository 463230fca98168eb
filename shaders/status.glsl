// How a kernel tells the host that its data is invalid. `failure` is the host's number for it.

layout(binding = STATUS_BINDING, std430) buffer Status { int status; };

void fail() {
  if (status == 0) status = failure;
}
