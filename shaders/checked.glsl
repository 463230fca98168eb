// The end of every shader in a poisoned build. A read outside a tensor can crash a device even if
// its value is dropped, so it is reported.

layout(binding = STRAY_BINDING, std430) writeonly buffer Stray { int stray_read; };

#undef main
void main() {
  unchecked_main();
  if (strayed) stray_read = ~0;
}
