// The single-threaded kernels. kernels/table.cpp is compiled once per instruction set and fills one table.
#pragma once

#include "formats.h"

namespace kvell {

enum class Epilogue {
  store,
  add,
  gate,  // the panel holds 16 gate and 16 up outputs; store silu(gate) * up
};

// Some rows of activations times one panel.
struct PanelProduct {
  Format format;
  const std::byte* panel;
  int blocks;
  const std::byte* input;  // [rows][blocks] ActivationBlock for a quantised format, else [rows][blocks * 64] float
  int rows;
  const float* bias;  // [32], or null
  Epilogue epilogue;
  float* output;
  size_t output_stride;
};

// Some queries against one segment of one KV head.
struct SegmentVisit {
  DType type;
  int head_dim;
  int rows;
  const float* queries;                 // [head_dim][kTileRows], already scaled
  const int* visible;                   // [rows]: how many of the segment's keys each row reaches
  const int* hidden;                    // [rows]: how many of those, from the first, a window hides. Fewer than all
  const void* pages[kSegmentPages];     // head pages; those that no row sees are not read
  const void* upcoming[kSegmentPages];  // head pages to prefetch, or null
  float* states;                        // [rows][state_floats(head_dim)], overwritten
};

struct Kernels {
  const char* name;
  bool fused;  // whether multiply-add rounds once. All tables that agree on this give the same bits

  void (*widen)(const void* source, DType type, size_t count, float* out);
  // For these five, all rows are padded with zeros to whole blocks.
  float (*inverse_rms)(const float* x, size_t count, float eps);  // 1 / sqrt(mean(x²) + eps)
  void (*scale_row)(const float* x, const float* gain, size_t count, float factor, float* out);  // x * factor * gain
  void (*add_scaled)(const float* x, size_t count, float factor, float* out);                    // out += x * factor
  void (*quantize)(const float* x, int blocks, ActivationBlock* out);
  // Writes one output's weights, times `scales`, into its column of a panel.
  void (*pack)(const float* weights, const float* scales, int blocks, Format format, int column, std::byte* panel);

  void (*multiply)(const PanelProduct& product);

  // x * gain / sqrt(mean(x²) + eps) in place, for one head, which is not padded.
  void (*norm_head)(float* head, const float* gain, size_t count, float eps);
  // Turns one head in place. Pair i is channels (2i, 2i + 1) if interleaved, else (i, i + pairs).
  void (*rotate)(float* head, const float* cos, const float* sin, int pairs, bool interleaved);
  // Rounds to fp16, saturating.
  void (*store_kv)(const float* key, const float* value, int head_dim, int slot, Half* head_page);
  void (*visit)(const SegmentVisit& visit);
  // Folds the states of a later segment into `states`.
  void (*merge)(float* states, const float* later, int rows, int head_dim);

  // For these two, count is a multiple of 16.
  float (*max)(const float* x, size_t count);
  // out = exp((x - shift) * scale); returns the sum.
  float (*exp_sum)(const float* x, size_t count, float shift, float scale, float* out);

  // For measuring the machine. The second returns how many operations it did.
  void (*read_all)(const std::byte* memory, size_t bytes);
  double (*multiply_only)(bool integers, int rounds);
};

}  // namespace kvell
