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
uvec2 X_pack(X_Texel texel) { return pack_halves(texel); }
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
#elif X_DTYPE == INT64
// Memory is declared in words, so that a device without int64 has no 64-bit type to lay out.
#define X_Packed ivec4[2]
X_Texel X_unpack(ivec4[2] words) {
  return X_Texel(packInt2x32(words[0].xy), packInt2x32(words[0].zw), packInt2x32(words[1].xy), packInt2x32(words[1].zw));
}
ivec4[2] X_pack(X_Texel texel) {
  return ivec4[2](ivec4(unpackInt2x32(texel.x), unpackInt2x32(texel.y)), ivec4(unpackInt2x32(texel.z), unpackInt2x32(texel.w)));
}
#else
#define X_Packed X_Texel
#define X_unpack(texel) (texel)
#define X_pack(texel) (texel)
#endif

#if X_WRITABLE && X_DTYPE == FLOAT16 && !HAS_HALF_STORES
// This device's fp16 image stores are faulty, so the image is written through a view of integers.
#define X_IMAGE(number, D) layout(binding = number, rgba16ui) uniform writeonly uimage##D
#define X_for_image(texel) (X_pack(texel).xxyy >> uvec4(0, 16, 0, 16) & 0xffffu)
#elif X_WRITABLE
#define X_IMAGE(number, D) layout(binding = number, X_FORMAT) uniform writeonly X_image(image##D)
#define X_for_image(texel) X_image(vec4)(texel)
#else
#define X_IMAGE(number, D) layout(binding = number) uniform X_image(texture##D)
#endif

// A buffer is declared as several views, each with items of another size. One that is longer than
// a descriptor reaches is bound as several pages. They are not an array of descriptors, which needs
// an optional feature, and which Metal cannot alias.
#if X_WRITABLE
#define X_BUFFER(page) layout(binding = X_BUFFER_BINDING + page, std430) buffer
#else
#define X_BUFFER(page) layout(binding = X_BUFFER_BINDING + page, std430) readonly buffer
#endif
#define X_VIEW_PAGE(page, view, Block, Item, unused) X_BUFFER(page) Block##page { Item view##page[]; };
#define X_VIEW(view, Block, Item) X_EACH_PAGE(X_VIEW_PAGE, view, Block, Item, 0)

// Applies the macro `action` to one item of a view whose items have that many bytes.
#define X_AT(action, view, item, bytes) { X_EACH_PAGE(X_ON_PAGE, action, view, item, bytes) }
#if X_PAGES > 1
#define X_ON_PAGE(page, action, view, item, bytes) \
  if (uint(item) / (X_PAGE_BYTES / (bytes)) == page) action(view##page[(item) & (X_PAGE_BYTES / (bytes) - 1)]);
#else
#define X_ON_PAGE(page, action, view, item, bytes) action(view##page[item]);
#endif

// X_Stored is one element of a buffer, where the device can address one.
#if X_DTYPE == INT64
#define X_Stored ivec2
#elif X_BYTES == 4
#define X_Stored X_Lane
#elif X_WRITABLE && X_BYTES == 2 && HAS_16BIT_STORAGE
#define X_Stored uint16_t
#elif X_WRITABLE && X_BYTES == 1 && HAS_8BIT_STORAGE
#define X_Stored uint8_t
#endif

#ifdef X_BUFFER_BINDING
X_VIEW(X_texels, X_Texels, X_Packed)
#if X_WRITABLE
X_VIEW(X_words, X_Words, uint)
#endif
#ifdef X_Stored
X_VIEW(X_lanes, X_Lanes, X_Stored)
#endif
#endif
#ifdef X_TEXTURE_3D_BINDING
X_IMAGE(X_TEXTURE_3D_BINDING, 3D) X_volume;
#endif
#ifdef X_TEXTURE_2D_BINDING
X_IMAGE(X_TEXTURE_2D_BINDING, 2D) X_plane;
#endif

int X_address(Index index) { return X_access.offset + inner(index, X_access.strides); }

ivec3 X_position(int address) { return (ivec3(address) >> X_access.shifts) & X_access.masks; }

#if X_WRITABLE

#ifdef X_BUFFER_BINDING
void X_store_element(int address, X_Lane value) {
#if X_DTYPE == INT64
#define X_STORE(item) item = unpackInt2x32(value)
#elif X_BYTES == 4
#define X_STORE(item) item = value
#else
  uint bits = uvec2(X_pack(X_Texel(value, 0, 0, 0))).x;
#define X_STORE(item) item = X_Stored(bits)
#endif
#ifdef X_Stored
  X_AT(X_STORE, X_lanes, address, X_BYTES)
#else
  // Other threads own the rest of this word.
  int shift = (address * X_BYTES & 3) * 8;
#define X_MERGE(item) atomicAnd(item, ~(((1u << 8 * X_BYTES) - 1u) << shift)), atomicOr(item, bits << shift)
  X_AT(X_MERGE, X_words, address / (4 / X_BYTES), 4)
#endif
}
#endif

// Write the first `count` lanes. In a texture that is a whole texel.
void X_store(int address, int count, X_Texel texel) {
  texel = X_narrow(texel);
#ifdef X_BUFFER_BINDING
  if (X_access.storage == BUFFER) {
    if (X_access.aligned != 0 && count == 4) {
      X_Packed value = X_pack(texel);
      X_AT(STORE, X_texels, address >> 2, 4 * X_BYTES)
    } else {
      UNROLL for (int lane = 0; lane < 4; ++lane) {
        if (lane < count) X_store_element(address + lane * X_access.lane_stride, texel[lane]);
      }
    }
  }
#endif
#if X_IS_FLOAT
  texel = mix(X_Texel(X_access.poisons_padding != 0 ? NAN : 0.0), texel, lanes_below(count));
#else
  texel = mix(X_Texel(X_access.poisons_padding * 0x55), texel, lanes_below(count));
#endif
  ivec3 position = X_position(address);
#ifdef X_TEXTURE_3D_BINDING
  if (X_access.storage == TEXTURE_3D) imageStore(X_volume, position, X_for_image(texel));
#endif
#ifdef X_TEXTURE_2D_BINDING
  if (X_access.storage == TEXTURE_2D) imageStore(X_plane, position.xy, X_for_image(texel));
#endif
}

#else

void X_note_read(int address) {
#if CHECKED
  bool aside = any(greaterThan(X_position(address), X_position(X_access.last)));
  bool beyond = uint(address) > uint(X_access.last);
  strayed = any(bvec3(strayed, aside, beyond));
#endif
}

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
  X_note_read(address);
  X_Texel texel = X_Texel(X_literal());
#ifdef X_BUFFER_BINDING
  if (X_access.storage == BUFFER) {
    X_Packed value;
    X_AT(LOAD, X_texels, address >> 2, 4 * X_BYTES)
    texel = X_unpack(value);
  }
#endif
  ivec3 position = X_position(address);
#ifdef X_TEXTURE_3D_BINDING
  if (X_access.storage == TEXTURE_3D) texel = X_Texel(texelFetch(X_volume, position, 0));
#endif
#ifdef X_TEXTURE_2D_BINDING
  if (X_access.storage == TEXTURE_2D) texel = X_Texel(texelFetch(X_plane, position.xy, 0));
#endif
  return texel;
}

#if X_DTYPE == FLOAT16 && defined(X_BUFFER_BINDING)
X_VIEW(X_eights, X_Eights, uvec4)

// The bits of eight elements of a buffer, from an address that is a multiple of eight.
uvec4 X_eight(int address) {
  X_note_read(address | 4);
  uvec4 value;
  X_AT(LOAD, X_eights, address >> 3, 16)
  return value;
}
#endif

X_Lane X_element(int address) {
#if defined(X_BUFFER_BINDING) && X_BYTES >= 4
  if (X_access.storage == BUFFER) {
    X_note_read(address);
    X_Stored value;
    X_AT(LOAD, X_lanes, address, X_BYTES)
#if X_DTYPE == INT64
    return packInt2x32(value);
#else
    return value;
#endif
  }
#endif
  X_Texel texel = X_texel(address);
  return texel[lane_of(address)];
}

// Read `count` lanes, at least one. The rest are zero: selected, since padding may hold a NaN.
X_Texel X_load(int address, int count) {
  X_Texel texel = X_Texel(0);
#if SPECIALIZED
  if (X_access.aligned != 0) {
    texel = X_texel(address);
  } else {
    UNROLL for (int lane = 0; lane < 4; ++lane) {
      texel[lane] = X_element(address + min(lane, count - 1) * X_access.lane_stride);
    }
  }
#else
  // One call serves both cases, since each is inlined with the code for every storage.
  UNROLL for (int lane = 0; lane < (X_access.aligned != 0 ? 1 : count); ++lane) {
    int at = address + lane * X_access.lane_stride;
    X_Texel whole = X_texel(at);
    texel[lane] = whole[lane_of(at)];
    if (X_access.aligned != 0) texel = whole;
  }
#endif
  return mix(X_Texel(0), texel, lanes_below(count));
}

X_Texel X_read(Index index, int count) { return X_load(X_address(index), count); }

bool X_present() { return X_access.storage != ABSENT; }

#endif
