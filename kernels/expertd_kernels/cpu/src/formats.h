// The weight formats, named as in `formats.py`, and a matrix in one of them.
#pragma once

#include <cstdint>

namespace expertd {

// The form in which a format's products read the rows of x.
enum class Input {
  none,        // it is a format of scales
  floats,      // see `floating.h`
  wide_spans,  // see `integer.h`
  narrow_spans,
  superblocks,  // see `block_products.h`
  paired_superblocks,
};

// Each format's name, the values and bytes of a block, its input, whether its scales lie apart, and the bytes
// of its codebook.
#define EXPERTD_FORMATS(X)                      \
  X(float32, 1, 4, floats, false, 0)            \
  X(float16, 1, 2, floats, false, 0)            \
  X(bfloat16, 1, 2, floats, false, 0)           \
  X(float8_e4m3fn, 1, 1, floats, true, 0)       \
  X(float8_e8m0fnu, 1, 1, none, false, 0)       \
  X(int8, 1, 1, wide_spans, false, 0)           \
  X(int4, 1, 1, narrow_spans, false, 0)         \
  X(mxfp4, 32, 16, paired_superblocks, true, 0) \
  X(nvfp4, 16, 8, paired_superblocks, true, 0)  \
  X(uint4, 32, 16, paired_superblocks, true, 0) \
  X(uint8, 32, 32, superblocks, true, 0)        \
  X(q4_0, 32, 18, superblocks, false, 0)        \
  X(q4_1, 32, 20, superblocks, false, 0)        \
  X(q5_0, 32, 22, superblocks, false, 0)        \
  X(q5_1, 32, 24, superblocks, false, 0)        \
  X(q8_0, 32, 34, superblocks, false, 0)        \
  X(q2_k, 256, 84, superblocks, false, 0)       \
  X(q3_k, 256, 110, superblocks, false, 0)      \
  X(q4_k, 256, 144, superblocks, false, 0)      \
  X(q5_k, 256, 176, superblocks, false, 0)      \
  X(q6_k, 256, 210, superblocks, false, 0)      \
  X(iq4_nl, 32, 18, superblocks, false, 0)      \
  X(iq4_xs, 256, 136, superblocks, false, 0)    \
  X(mxfp4_gguf, 32, 17, superblocks, false, 0)  \
  X(tq2_0, 256, 66, superblocks, false, 0)      \
  X(iq1_s, 256, 50, superblocks, false, 16384)  \
  X(iq1_m, 256, 56, superblocks, false, 16384)  \
  X(iq2_xxs, 256, 66, superblocks, false, 2048) \
  X(iq2_xs, 256, 74, superblocks, false, 4096)  \
  X(iq2_s, 256, 82, superblocks, false, 8192)   \
  X(iq3_xxs, 256, 98, superblocks, false, 1024) \
  X(iq3_s, 256, 110, superblocks, false, 2048)

#define EXPERTD_NAME(name, ...) name,
enum class Format { EXPERTD_FORMATS(EXPERTD_NAME) };

struct Traits {
  int values, bytes;
  Input input;
  bool scales_apart;
  int codebook_bytes;
};

#define EXPERTD_TRAITS(name, values, bytes, input, ...) {values, bytes, Input::input, __VA_ARGS__},
static constexpr Traits kTraits[] = {EXPERTD_FORMATS(EXPERTD_TRAITS)};

static constexpr const Traits& traits(Format format) { return kTraits[static_cast<int>(format)]; }

static constexpr bool is_plain(Format format) { return traits(format).input == Input::floats && !traits(format).scales_apart; }
static constexpr bool in_spans(Input input) { return input == Input::wide_spans || input == Input::narrow_spans; }
static constexpr bool in_superblocks(Input input) { return input == Input::superblocks || input == Input::paired_superblocks; }

// Bytes at any alignment: in memory, or for an expert in a file, with `data` null.
struct Place {
  const char* data = nullptr;
  int fd = -1;
  int64_t offset = 0;
};

// A factor for each block of a matrix, and perhaps a zero point.
struct Scaling {
  Place place;
  Format format = Format::float32;
  int64_t block_rows = 1, block_cols = 1;
  int64_t across = 0;   // the blocks in a row of them
  int64_t skipped = 0;  // the rows of the first block that lie above the matrix
  const uint8_t* zeros = nullptr;
  float global = 1;
};

// Row-major [rows, cols], as checkpoints store it.
struct Matrix : Place {
  Format format = Format::float32;
  int64_t rows = 0, cols = 0;
  const float* bias = nullptr;  // [rows], or null
  Scaling scaling = {};
  const int8_t* codebook = nullptr;
  bool repacked = false;  // see `repacked.h`
};

// The layout of int8 and int4 rows: runs of values, and then a bfloat16 scale for each group of each span.
constexpr int kRun = 64, kSpan = 512, kGroups = 16;

static constexpr int64_t integer_values(Format format, int64_t cols) {  // bytes of a row's values
  const int64_t in_a_run = format == Format::int4 ? 2 * kRun : kRun;
  return (cols + in_a_run - 1) / in_a_run * kRun;
}

static constexpr int64_t row_bytes(const Matrix& w) {
  const Traits& own = traits(w.format);
  if (in_spans(own.input)) return integer_values(w.format, w.cols) + (w.cols + kSpan - 1) / kSpan * kGroups * 2;
  return w.cols / own.values * own.bytes;
}

static constexpr bool may_be_repacked(const Matrix& w) { return w.cols >= 256 && w.cols % 32 == 0; }

static constexpr int64_t scale_row_bytes(const Scaling& scaling) { return scaling.across * traits(scaling.format).bytes; }

static constexpr void advance(Place& place, int64_t bytes) {
  if (place.data) place.data += bytes;
  else place.offset += bytes;
}

// Rows [first, first + count) of a matrix.
static constexpr Matrix chunk_of(Matrix w, int64_t first, int64_t count) {
  advance(w, first * row_bytes(w));
  w.rows = count;
  if (w.bias) w.bias += first;
  if (Scaling& scaling = w.scaling; scaling.across) {
    const int64_t above = scaling.skipped + first, blocks = above / scaling.block_rows;
    advance(scaling.place, blocks * scale_row_bytes(scaling));
    if (scaling.zeros) scaling.zeros += blocks * scaling.across;
    scaling.skipped = above % scaling.block_rows;
  }
  return w;
}

}  // namespace expertd
