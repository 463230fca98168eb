// The end of every shader in a campaign's checked build. It reports hazards: mistakes that may give
// the right answer on this device and fail on another, such as an unused read outside a tensor.
// The host adds the calls of the `watch_` functions to the compiled shader (instrument.py).

layout(binding = STRAY_BINDING, std430) buffer Hazards { int hazards; };

int own_hazards = 0;

#if WATCHES_INDICES
// Gives an index that is safe to use.
int watch_index(const int index, const int length) {
  bool inside = uint(index) < uint(length);
  own_hazards |= inside ? 0 : OVERRUN;
  return inside ? index : 0;
}
#endif

#if WATCHES_RACES
// The latest access to some of the shared elements. From its high bits down, a record has the rest
// of the element's number, how many barriers had passed, the thread, and whether it wrote.
shared uint shadow[SHADOW_RECORDS];
uint barriers_passed = 1u;

int watch_barrier() {
  ++barriers_passed;
  return 0;
}

int watch_shared(const int array, const int index, const int writes) {
#ifdef SHARED_VECTORS
  // A generic product has room for any tile, but a specialized one would have only this much.
  own_hazards |= index < vectors_in_use ? 0 : OVERRUN;
#endif
  uint element = uint(index + array * 16421);
  uint moment = element / SHADOW_RECORDS << 12 | barriers_passed;
  uint record = moment << 11 | gl_LocalInvocationID.x << 1 | uint(writes);
  uint last = atomicExchange(shadow[element % SHADOW_RECORDS], record);
  bool met = last >> 11 == moment && last >> 1 != record >> 1 && ((last | record) & 1u) != 0u;
  own_hazards |= met && barriers_passed < 4096u ? RACE : 0;
  return 0;
}

int watch_start() {
  for (uint i = gl_LocalInvocationID.x; i < SHADOW_RECORDS; i += WORKGROUP) shadow[i] = 0u;
  barrier();
  return watch_shared(0, 0, 0) + watch_barrier();
}
#endif

#undef main
void main() {
  // The compiler would drop a function that the source never calls.
#if WATCHES_INDICES
  watch_index(0, 1);
#endif
#if WATCHES_RACES
  watch_start();
#endif
  unchecked_main();
  own_hazards |= strayed ? STRAY_READ : 0;
  if (own_hazards != 0) atomicOr(hazards, own_hazards);
}
