#include "program.h"

namespace jaxaccel {

static_assert(sizeof(Place) == 12 && sizeof(Instruction) == 12, "each is three words of the encoding");

const Instruction* Program::Only() const { return end - begin == 3 && begin->op == Op::kEnd ? begin + 1 : nullptr; }

bool ProgramReader::Fits(const Place& place, int64_t width) const {
  if (place.operand == Place::kNone) return true;
  if (place.operand < 0 || place.operand >= operand_count_) return false;
  const int64_t columns = operands_[place.operand].columns;
  return place.column == Place::kOnePerRow ? columns == 1 : place.column >= 0 && width <= columns - place.column;
}

bool ProgramReader::Read(int64_t width, bool after_product, Program& program) {
  if (left_ < 2) return false;
  const int64_t place_count = next_[0], instruction_count = next_[1];
  const int64_t words = 2 + 3 * (place_count + instruction_count);
  if (place_count < 1 || place_count > kMaxPlaces || instruction_count < 2 || words > left_) return false;
  const auto* places = reinterpret_cast<const Place*>(next_ + 2);
  const auto* instructions = reinterpret_cast<const Instruction*>(places + place_count);
  program = {operands_, places, static_cast<int>(place_count), instructions, instructions + instruction_count};
  next_ += words;
  left_ -= words;

  for (int64_t i = 0; i < place_count; ++i) {
    if (!Fits(places[i], width)) return false;
  }
  const auto is_below = [](int64_t number, int64_t limit) { return number >= 0 && number < limit; };
  int64_t passes = 0;
  for (const Instruction* at = program.begin; at < program.end; ++at) {
    if (!is_below(static_cast<int32_t>(at->op), static_cast<int32_t>(Op::kCount))) return false;
    if (!is_below(at->place, place_count) || !is_below(at->other, place_count)) return false;
    if (at->op == Op::kProduct && !after_product) return false;
    passes += at->op == Op::kEnd;
  }
  return program.end[-1].op == Op::kEnd && (after_product ? passes == 2 : passes % 2 == 0);
}

}  // namespace jaxaccel
