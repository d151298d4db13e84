// Attention over arrays in any layout, described by their strides.
#pragma once

#include <array>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "format.h"

namespace jaxaccel {

struct StridedAttention {
  static constexpr int kMaxOuterAxes = 8;
  static constexpr int kKeyBlock = 64;  // the keys that are weighed at once
  enum Array { kQ, kK, kV, kBias, kMask, kOut, kLengths, kArrays };

  struct Axis {
    int64_t size = 1;
    int64_t steps[kArrays] = {};  // in elements; 0 for an array that is broadcast along it
  };

  // Several axes that are counted through as one, the last of them fastest.
  struct Axes {
    int64_t size = 1;
    int count = 0;
    Axis each[kMaxOuterAxes];
  };

  // A group has keys and values of its own. Its rows are the queries, each repeated along the `sharing` axes.
  Axes groups, sharing;
  Axis queries, keys, key_features, value_features;

  int64_t origins[kArrays] = {};  // where each array begins, in elements
  const float* q = nullptr;
  const void *k = nullptr, *v = nullptr;
  Element k_element = Element::kFloat32, v_element = Element::kFloat32;
  const float* bias = nullptr;
  const uint8_t* mask = nullptr;
  float* out = nullptr;

  float scale = 1;
  bool capped = false;
  float cap = 0;
  float fill = -__builtin_inff();  // the logit where the mask is false
  bool bias_after_mask = false;
  bool rounded = false;  // many rows may be multiplied in 16 bits

  // In place of a mask: how many keys are live. No other is read, and a row that sees none gives zeros.
  const int32_t* lengths = nullptr;
  bool causal = false;  // the queries are the last live positions
  // With `causal`: a query sees only so many positions, and position p lies at key p % keys.size. If that wraps,
  // keys.size is a multiple of kKeyBlock.
  int64_t window = 0;

  void AddOuterAxis(const Axis& axis);

  // Sets the axes from einsum-like letters for q, k, v, the bias, the mask and the result, with commas between them.
  // The arrays are dense. An axis "-" of q, k or v is read at one index, the next of `picks`. Returns what is wrong,
  // or nothing.
  std::string SetAxes(std::string_view letters, const std::array<std::vector<int64_t>, kOut + 1>& shapes,
                      const std::vector<int32_t>& picks = {});
};

}  // namespace jaxaccel
