// Loads and stores for one tensor, in any storage and dtype. The host includes this once for each
// tensor, with the tensor's name in place of the prefix X.

// X_Lane and X_Texel are the types that a kernel sees. X_Packed is four elements of a buffer.
#if X_DTYPE == FLOAT32 || X_DTYPE == FLOAT16
#define X_IS_FLOAT 1
#define X_Lane float
#define X_Texel vec4
#define X_image(kind) kind
#elif X_DTYPE == INT64
#define X_IS_FLOAT 0
#define X_Lane int64_t
#define X_Texel i64vec4
#else
#define X_IS_FLOAT 0
#define X_Lane int
#define X_Texel ivec4
#if X_DTYPE == UINT8 || X_DTYPE == BOOL
#define X_image(kind) u##kind
#else
#define X_image(kind) i##kind
#endif
#endif

#if X_DTYPE == FLOAT32
#define X_BYTES 4
#define X_FORMAT rgba32f
#elif X_DTYPE == FLOAT16
#define X_BYTES 2
#define X_FORMAT rgba16f
#elif X_DTYPE == INT64
#define X_BYTES 8
#elif X_DTYPE == INT32
#define X_BYTES 4
#define X_FORMAT rgba32i
#elif X_DTYPE == INT16
#define X_BYTES 2
#define X_FORMAT rgba16i
#elif X_DTYPE == INT8
#define X_BYTES 1
#define X_FORMAT rgba8i
#else
#define X_BYTES 1
#define X_FORMAT rgba8ui
#endif

// The nearest value that this dtype holds: floats round and integers wrap.
X_Texel X_narrow(X_Texel texel) {
#if X_DTYPE == FLOAT16
  return round_to_half(texel);
#elif X_DTYPE == INT16 || X_DTYPE == INT8
  return bitfieldExtract(texel, 0, 8 * X_BYTES);
#elif X_DTYPE == UINT8
  return texel & 0xff;
#elif X_DTYPE == BOOL
  return ivec4(bvec4(texel));
#else
  return texel;
#endif
}

// Elements smaller than a word are unpacked by hand, so that reading needs no optional feature.
#if X_DTYPE == FLOAT16
#define X_Packed uvec2
X_Texel X_unpack(uvec2 words) { return vec4(unpackHalf2x16(words.x), unpackHalf2x16(words.y)); }
uvec2 X_pack(X_Texel texel) { return uvec2(packHalf2x16(texel.xy), packHalf2x16(texel.zw)); }
#elif X_DTYPE == INT16
#define X_Packed uvec2
X_Texel X_unpack(uvec2 words) { return X_narrow(ivec4(words.xxyy >> uvec4(0, 16, 0, 16))); }
uvec2 X_pack(X_Texel texel) { return uvec2((texel.xz & 0xffff) | (texel.yw << 16)); }
#elif X_BYTES == 1
#define X_Packed uint
X_Texel X_unpack(uint word) { return X_narrow(ivec4((uvec4(word) >> uvec4(0, 8, 16, 24)) & 0xffu)); }
uint X_pack(X_Texel texel) {
  ivec4 bytes = (texel & 0xff) << ivec4(0, 8, 16, 24);
  return uint(bytes.x | bytes.y | bytes.z | bytes.w);
}
#else
#define X_Packed X_Texel
#define X_unpack(texel) (texel)
#define X_pack(texel) (texel)
#endif

#if X_WRITABLE
#define X_BUFFER(Block) layout(binding = X_BUFFER_BINDING, std430) buffer Block
#define X_IMAGE(number, D) layout(binding = number, X_FORMAT) uniform writeonly X_image(image##D)
#else
#define X_BUFFER(Block) layout(binding = X_BUFFER_BINDING, std430) readonly buffer Block
#define X_IMAGE(number, D) layout(binding = number) uniform X_image(texture##D)
#endif

// A buffer longer than one descriptor reaches is bound as several pages. X_AT(address) opens a
// statement in which `page` and `at` locate that element.
#if X_PAGES > 1
#define X_PAGE_SIZE (X_PAGE_BYTES / X_BYTES)
#define X_AT(address) \
  int at = (address) & (X_PAGE_SIZE - 1); \
  [[unroll]] for (int page = 0; page < X_PAGES; ++page) if (page == (address) / X_PAGE_SIZE)
#else
#define X_AT(address) const int page = 0; int at = (address);
#endif

#define X_NARROW_STORES (X_BYTES == 2 && HAS_16BIT_STORAGE || X_BYTES == 1 && HAS_8BIT_STORAGE)

#ifdef X_BUFFER_BINDING
X_BUFFER(X_Texels) { X_Packed items[]; } X_texels[X_PAGES];
X_BUFFER(X_Words) { uint items[]; } X_words[X_PAGES];
#if X_BYTES >= 4
X_BUFFER(X_Lanes) { X_Lane items[]; } X_lanes[X_PAGES];
#elif X_WRITABLE && X_NARROW_STORES && X_BYTES == 2
X_BUFFER(X_Lanes) { uint16_t items[]; } X_lanes[X_PAGES];
#elif X_WRITABLE && X_NARROW_STORES
X_BUFFER(X_Lanes) { uint8_t items[]; } X_lanes[X_PAGES];
#endif
#endif
#ifdef X_TEXTURE_3D_BINDING
X_IMAGE(X_TEXTURE_3D_BINDING, 3D) X_volume;
#endif
#ifdef X_TEXTURE_2D_BINDING
X_IMAGE(X_TEXTURE_2D_BINDING, 2D) X_plane;
#endif

int X_address(Index index) { return address_of(X_access, index); }

#if X_WRITABLE

#ifdef X_BUFFER_BINDING
void X_store_element(int address, X_Lane value) {
#if X_BYTES >= 4
  X_AT(address) X_lanes[page].items[at] = value;
#else
  uint bits = uvec2(X_pack(X_Texel(value, 0, 0, 0))).x;
#if X_NARROW_STORES && X_BYTES == 2
  X_AT(address) X_lanes[page].items[at] = uint16_t(bits);
#elif X_NARROW_STORES
  X_AT(address) X_lanes[page].items[at] = uint8_t(bits);
#else
  // Other invocations own the rest of this word.
  int shift = address * X_BYTES % 4 * 8;
  X_AT(address) {
    atomicAnd(X_words[page].items[at / (4 / X_BYTES)], ~(((1u << 8 * X_BYTES) - 1u) << shift));
    atomicOr(X_words[page].items[at / (4 / X_BYTES)], bits << shift);
  }
#endif
#endif
}
#endif

// Write the first `count` lanes. In a texture that is a whole texel.
void X_store(int address, int count, X_Texel texel) {
  texel = X_narrow(texel);
#ifdef X_BUFFER_BINDING
  if (X_access.storage == BUFFER) {
    if (X_access.aligned != 0 && count == 4) {
      X_AT(address) X_texels[page].items[at >> 2] = X_pack(texel);
    } else {
      UNROLL for (int lane = 0; lane < 4; ++lane) {
        if (lane < count) X_store_element(address + lane * X_access.step, texel[lane]);
      }
    }
  }
#endif
#if X_IS_FLOAT
  texel = mix(X_Texel(X_access.padding != 0 ? NAN : 0.0), texel, lanes_below(count));
#else
  texel = mix(X_Texel(X_access.padding * 0x55), texel, lanes_below(count));
#endif
  ivec3 position = position_of(X_access, address);
#ifdef X_TEXTURE_3D_BINDING
  if (X_access.storage == TEXTURE_3D) imageStore(X_volume, position, X_image(vec4)(texel));
#endif
#ifdef X_TEXTURE_2D_BINDING
  if (X_access.storage == TEXTURE_2D) imageStore(X_plane, position.xy, X_image(vec4)(texel));
#endif
}

#else

X_Lane X_literal() {
#if X_IS_FLOAT
  return intBitsToFloat(X_access.literal.x);
#elif X_DTYPE == INT64
  return packInt2x32(X_access.literal);
#else
  return X_access.literal.x;
#endif
}

// The whole texel, or aligned vector of a buffer, that holds an address. Its padding is undefined.
X_Texel X_texel(int address) {
  note_read(X_access, address);
  X_Texel texel = X_Texel(X_literal());
#ifdef X_BUFFER_BINDING
  if (X_access.storage == BUFFER) {
    X_AT(address) texel = X_unpack(X_texels[page].items[at >> 2]);
  }
#endif
  ivec3 position = position_of(X_access, address);
#ifdef X_TEXTURE_3D_BINDING
  if (X_access.storage == TEXTURE_3D) texel = X_Texel(texelFetch(X_volume, position, 0));
#endif
#ifdef X_TEXTURE_2D_BINDING
  if (X_access.storage == TEXTURE_2D) texel = X_Texel(texelFetch(X_plane, position.xy, 0));
#endif
  return texel;
}

#if X_DTYPE == FLOAT16 && defined(X_BUFFER_BINDING)
X_BUFFER(X_Eights) { uvec4 items[]; } X_eights[X_PAGES];

// The bits of eight elements of a buffer, from an address that is a multiple of eight.
uvec4 X_eight(int address) {
  note_read(X_access, address | 4);
  uvec4 bits;
  X_AT(address) bits = X_eights[page].items[at >> 3];
  return bits;
}
#endif

X_Lane X_element(int address) {
#if defined(X_BUFFER_BINDING) && X_BYTES >= 4
  if (X_access.storage == BUFFER) {
    note_read(X_access, address);
    X_Lane value;
    X_AT(address) value = X_lanes[page].items[at];
    return value;
  }
#endif
  return X_texel(address)[lane_of(address)];
}

// Read `count` lanes, at least one. The rest are zero: selected, since padding may hold a NaN.
X_Texel X_load(int address, int count) {
  X_Texel texel = X_Texel(0);
  if (X_access.aligned != 0) {
    texel = X_texel(address);
  } else {
    UNROLL for (int lane = 0; lane < (SPECIALIZED != 0 ? 4 : count); ++lane) {
      texel[lane] = X_element(address + min(lane, count - 1) * X_access.step);
    }
  }
  return mix(X_Texel(0), texel, lanes_below(count));
}

X_Texel X_read(Index index, int count) { return X_load(X_address(index), count); }

bool X_present() { return X_access.storage != ABSENT; }

#endif
