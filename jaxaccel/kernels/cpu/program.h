// Short elementwise programs that run before and after a product, as `kernels/assembler.py` encodes them.
//
// The machine has an accumulator, which holds a block of one row in registers, and numbered places. A program is an
// even number of passes, each closed by kEnd. They alternate: one that runs once a row, on values that are the same
// all along it, and one that runs on each block of the row. The last leaves the result in the accumulator.
#pragma once

#include "format.h"

namespace jaxaccel {

constexpr int kMaxPlaces = 100;  // each takes a block on the stack
constexpr int kMaxOperands = 64, kMaxWeights = 16;
constexpr int64_t kMaxInputs = 65536;  // a row is kept in the scratch

// In the order of `OPCODES` in `kernels/assembler.py`.
enum class Op : int32_t {
  kEnd, kLoad, kProduct, kStore,
  // A reduction gathers each block into the lanes of a place, and a later pass folds those.
  kGatherSum, kGatherMax, kFoldSum, kFoldMax,
  // The accumulator is the left argument and the place the right one, or the reverse for kSubFrom and kDivInto.
  kAdd, kSub, kSubFrom, kMul, kDiv, kDivInto, kMax, kMin, kLt, kLe, kGt, kGe, kEq, kNe, kOr,
  kSelect,  // `place` where the accumulator is zero, and else `other`
  kNeg, kAbs, kSign, kSquare, kSqrt, kRsqrt, kNot, kExp, kExpm1, kLog, kLog1p, kTanh, kLogistic, kErf, kErfc,
  kToBfloat16, kCount
};

struct Instruction {
  Op op;
  int32_t place, other;
};

// What a place holds until something is stored there.
struct Place {
  static constexpr int32_t kNone = -1, kOnePerRow = -1;
  int32_t operand;  // its number, or kNone for a constant
  int32_t column;   // of the operand, where reading begins, or kOnePerRow
  int32_t bits;     // of the constant
};

struct Operand {
  const float* data;
  int64_t columns;
  int64_t row_step;  // 0 if all rows are the same
};

struct Program {
  const Operand* operands;
  const Place* places;
  int place_count;
  const Instruction *begin, *end;

  // Its only instruction, if it has just one and runs that on blocks. Else null.
  const Instruction* Only() const;
};

// Reads programs one after the other. Each is the numbers of its places and instructions, and then those.
class ProgramReader {
 public:
  ProgramReader(const int32_t* words, int64_t word_count, const Operand* operands, int64_t operand_count)
      : next_(words), left_(word_count), operands_(operands), operand_count_(operand_count) {}

  // Returns false unless a program follows that is safe to run on rows of `width` columns.
  [[nodiscard]] bool Read(int64_t width, bool after_product, Program& program);
  bool AtEnd() const { return left_ == 0; }

 private:
  bool Fits(const Place& place, int64_t width) const;

  const int32_t* next_;
  int64_t left_;
  const Operand* operands_;
  int64_t operand_count_;
};

}  // namespace jaxaccel
