#include "strided_attention.h"

#include <algorithm>

namespace jaxaccel {
namespace {

// It may wrap in an empty array, which is never read.
uint64_t StepOf(const std::vector<int64_t>& shape, size_t axis) {
  uint64_t step = 1;
  for (size_t later = axis + 1; later < shape.size(); ++later) step *= shape[later];
  return step;
}

}  // namespace

void StridedAttention::AddOuterAxis(const Axis& axis) {
  if (axis.size == 1) return;
  Axes& axes = axis.steps[kK] || axis.steps[kV] || axis.steps[kLengths] ? groups : sharing;
  axes.each[axes.count++] = axis;
  axes.size *= axis.size;
}

std::string StridedAttention::SetAxes(std::string_view letters,
                                      const std::array<std::vector<int64_t>, kOut + 1>& shapes,
                                      const std::vector<int32_t>& picks) {
  if (std::count(letters.begin(), letters.end(), ',') != kOut) return "the axes must name six arrays";
  std::string_view names[kOut + 1];
  for (int array = 0; array <= kOut; ++array) {
    names[array] = letters.substr(0, letters.find(','));
    letters.remove_prefix(std::min(names[array].size() + 1, letters.size()));
    if (names[array].size() != shapes[array].size()) return "an array needs one letter for each of its axes";
  }

  auto pick = picks.begin();
  for (int array = 0; array <= kOut; ++array) {
    for (size_t at = 0; at < names[array].size(); ++at) {
      if (names[array][at] != '-') continue;
      if (array > kV || pick == picks.end() || *pick < 0 || *pick >= shapes[array][at]) {
        return "a picked axis must be one of q, k or v, and needs an index within it";
      }
      origins[array] = static_cast<int64_t>(origins[array] + *pick++ * StepOf(shapes[array], at));
    }
  }

  int outer_axes = 0;
  std::string done = "-";
  // The result goes first, so that tasks follow its order.
  for (int source = kOut; source >= 0; --source) {
    for (size_t place = 0; place < names[source].size(); ++place) {
      const char letter = names[source][place];
      if (done.find(letter) != done.npos) continue;
      done += letter;

      Axis axis{shapes[source][place]};
      unsigned holders = 0;
      for (int array = 0; array <= kOut; ++array) {
        const size_t at = names[array].find(letter);
        if (at == names[array].npos) continue;
        if (at != names[array].rfind(letter)) return "an array has a letter twice";
        if (shapes[array][at] != axis.size) return "the sizes of an axis do not agree";
        holders |= 1 << array;
        axis.steps[array] = static_cast<int64_t>(StepOf(shapes[array], at));
      }

      constexpr unsigned kTerms = 1 << kBias | 1 << kMask;
      bool fits = holders & 1 << kOut;
      if (letter == 'd') {
        key_features = axis;
        fits = holders == (1 << kQ | 1 << kK);
      } else if (letter == 'e') {
        value_features = axis;
        fits = holders == (1 << kV | 1 << kOut);
      } else if (letter == 'k') {
        keys = axis;
        fits = (holders & ~kTerms) == (1 << kK | 1 << kV);
      } else if (letter == 'q') {
        queries = axis;
        fits = (holders & ~kTerms & ~(1 << kQ)) == 1 << kOut;
      } else if (++outer_axes > kMaxOuterAxes) {
        return "there are more than " + std::to_string(kMaxOuterAxes) + " outer axes";
      } else if (fits) {
        AddOuterAxis(axis);
      }
      if (!fits) return "an axis is missing from an array that needs it, or is in one that cannot have it";
    }
  }
  return "";
}

}  // namespace jaxaccel
