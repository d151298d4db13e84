// Runs the programs of `program.h`.

// With this many vectors in the accumulator, an instruction's arithmetic hides the cost of finding the next one.
constexpr int kBlockVectors = 8, kBlockColumns = kBlockVectors * kLanes;
static_assert(kBlockColumns % kStrip == 0 && kPanel % kBlockColumns == 0);

// A panel of a product, before its gains. Each row has kPanel sums, in strips.
struct Sums {
  const float* first_row;
  int64_t row_step, strip_step;
  const float* gains;  // [kPanel]
};

// The long functions of one argument. They are apart, or their needs would drive the accumulator out of its registers.
__attribute__((noinline)) void ApplyFunction(Op op, Floats* values, int count) {
  const auto each = [=](auto function) JA_INLINE_LAMBDA {
    _Pragma("GCC unroll 2") for (int i = 0; i < count; ++i) values[i] = function(values[i]);
  };
#define JA_APPLY(value) return each([](Floats a) JA_INLINE_LAMBDA { return value; })
  switch (op) {
    case Op::kSign: JA_APPLY(math::Sign(a));
    case Op::kSqrt: JA_APPLY(math::Sqrt(a));
    case Op::kRsqrt: JA_APPLY(1.0f / math::Sqrt(a));
    case Op::kExp: JA_APPLY(math::Exp(a));
    case Op::kExpm1: JA_APPLY(math::Expm1(a));
    case Op::kLog: JA_APPLY(math::Log(a));
    case Op::kLog1p: JA_APPLY(math::Log1p(a));
    case Op::kTanh: JA_APPLY(math::Tanh(a));
    case Op::kLogistic: JA_APPLY(math::Logistic(a));
    case Op::kErf: JA_APPLY(math::Erf(a));
    case Op::kErfc: JA_APPLY(math::Erfc(a));
    case Op::kToBfloat16: JA_APPLY(math::ToBfloat16(a));
    default: __builtin_unreachable();
  }
#undef JA_APPLY
}

class Machine {
 public:
  // It will compute `count` columns of some rows, from column `first` on. `out` is where the first of those goes.
  JA_INLINE Machine(const Program& program, Range rows, int64_t first, int64_t count, float* out, int64_t out_step,
                    const Sums& sums = {})
      : program_(program), first_row_(rows.begin), end_row_(rows.end), count_(count), out_(out), out_step_(out_step),
        sums_(sums) {
    for (int i = 0; i < program.place_count; ++i) {
      const Place& place = program.places[i];
      Store(storage_[i], Splat(place.bits));
      values_[i] = {storage_[i], 0};
      if (place.operand == Place::kNone) continue;
      const Operand& operand = program.operands[place.operand];
      if (place.column == Place::kOnePerRow) {
        row_reads_[row_read_count_++] = {operand.data, operand.row_step, i};
      } else {
        block_reads_[block_read_count_++] = {operand.data + place.column + first, operand.row_step, i};
      }
    }
  }

  void Run() {
    if (count_ == 0) return;
    // Most programs after a product are a single pass, which then takes all the rows at once.
    const bool is_one_pass = sums_.gains && row_read_count_ == 0 && program_.begin->op == Op::kEnd;
    if (is_one_pass) return static_cast<void>(RunBlocks(program_.begin + 1, {first_row_, end_row_}));
    for (int64_t row = first_row_; row < end_row_; ++row) {
      for (const Read* read = row_reads_; read < row_reads_ + row_read_count_; ++read) {
        Store(storage_[read->place], Splat(read->data[row * read->row_step]));
      }
      for (const Instruction* pass = program_.begin; pass < program_.end;) {
        pass = RunBlocks(pass->op == Op::kEnd ? pass + 1 : RunOnce(pass), {row, row + 1});
      }
    }
  }

 private:
  struct Read {
    const float* data;
    int64_t row_step;
    int place;
  };

  struct Value {
    const float* data;
    int64_t step;  // between vectors: 0 where one serves the whole block
    JA_INLINE Floats operator[](int i) const { return Load<Floats>(data + i * step); }
  };

  // Each of these two runs a pass, and returns the next.
  __attribute__((noinline)) const Instruction* RunOnce(const Instruction* pass) {
    Floats value[1] = {};
    return Execute(pass, value, 0, 0, kLanes);
  }

  __attribute__((noinline)) const Instruction* RunBlocks(const Instruction* pass, Range rows) {
    const Instruction* next = nullptr;
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      for (int64_t column = 0; column < count_; column += kBlockColumns) {
        const int columns = static_cast<int>(Min(kBlockColumns, count_ - column));
        float* out = out_ + (row - first_row_) * out_step_ + column;
        PointAt(row, column, columns);
        if (row + kRowsAhead < rows.end) Prefetch(out + kRowsAhead * out_step_);
        Floats block[kBlockVectors] = {};
        next = Execute(pass, block, row - first_row_, column, columns);
        if (next < program_.end) continue;
        if (columns == kBlockColumns) {
          JA_UNROLL for (int i = 0; i < kBlockVectors; ++i) Store(out + i * kLanes, block[i]);
        } else {
          JA_UNROLL for (int i = 0; i < kBlockVectors; ++i) StoreSome(out + i * kLanes, block[i], columns - i * kLanes);
        }
      }
    }
    return next;
  }

  // A panel's rows lie too far apart for the hardware to fetch the next.
  static constexpr int kRowsAhead = 4;

  static JA_INLINE void Prefetch(const float* block) {
    JA_UNROLL for (int byte = 0; byte < kBlockColumns * 4; byte += 64) {
      __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(block) + byte));
    }
  }

  // Operands are read where they lie, but for a row's last block if that is short.
  JA_INLINE void PointAt(int64_t row, int64_t column, int columns) {
    for (const Read* read = block_reads_; read < block_reads_ + block_read_count_; ++read) {
      const float* data = read->data + row * read->row_step + column;
      if (read->row_step && row + kRowsAhead < end_row_) Prefetch(data + kRowsAhead * read->row_step);
      if (columns < kBlockColumns) {
        float* padded = storage_[read->place];
        JA_UNROLL for (int i = 0; i < kBlockColumns; i += kLanes) Store(padded + i, LoadSome(data, i, columns));
        data = padded;
      }
      values_[read->place] = {data, kLanes};
    }
  }

  // Joins the first `columns` values of a block onto the lanes of `total`.
  template <int kVectors, class Join>
  static JA_INLINE void Gather(const Floats (&block)[kVectors], int columns, float neutral, float* total, Join join) {
    Floats joined[2] = {Splat(neutral), Splat(neutral)};
    if (columns == kVectors * kLanes) {
      JA_UNROLL for (int i = 0; i < kVectors; ++i) joined[i % 2] = join(joined[i % 2], block[i]);
    } else {
      Ints lanes{};
      JA_UNROLL for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = lane;
      JA_UNROLL for (int i = 0; i < kVectors; ++i) {
        joined[i % 2] = join(joined[i % 2], lanes < columns - i * kLanes ? block[i] : Splat(neutral));
      }
    }
    Store(total, join(Load<Floats>(total), join(joined[0], joined[1])));
  }

  static JA_INLINE Floats FoldMax(Floats x) {
    const auto larger = [](auto a, auto b) JA_INLINE_LAMBDA { return a != a ? a : a > b ? a : b; };
    return Splat(FoldLanes<float, kLanes>(&x, larger));
  }

  // Runs one pass on the accumulator, and returns the next pass. `row` and `column` count from the machine's first.
  template <int kVectors>
  JA_INLINE const Instruction* Execute(const Instruction* at, Floats (&block)[kVectors], int64_t row, int64_t column,
                                       int columns) {
    const Floats yes = Splat(1.0f), no{};
    for (;; ++at) {
      const Value place = values_[at->place];

// Replaces each vector `a` of the accumulator. `b` is the same vector of the instruction's place.
#define JA_EACH(value)                                      \
  JA_UNROLL for (int i = 0; i < kVectors; ++i) {            \
    [[maybe_unused]] const Floats a = block[i], b = place[i]; \
    block[i] = value;                                       \
  }                                                         \
  continue

      switch (at->op) {
        case Op::kLoad: JA_EACH(b);
        case Op::kProduct: {
          const float* sums = sums_.first_row + row * sums_.row_step + column / kStrip * sums_.strip_step;
          JA_EACH(Load<Floats>(sums + i / kTileVectors * sums_.strip_step + i % kTileVectors * kLanes) *
                  Load<Floats>(sums_.gains + column + i * kLanes));
        }
        case Op::kStore: {
          float* to = storage_[at->place];
          JA_UNROLL for (int i = 0; i < kVectors; ++i) Store(to + i * kLanes, block[i]);
          values_[at->place] = {to, kVectors > 1 ? kLanes : 0};
          continue;
        }
        case Op::kGatherSum:
          Gather(block, columns, -0.0f, storage_[at->place], [](Floats a, Floats b) JA_INLINE_LAMBDA { return a + b; });
          continue;
        case Op::kGatherMax:
          Gather(block, columns, -math::kInfinity, storage_[at->place],
                 [](Floats a, Floats b) JA_INLINE_LAMBDA { return math::Maximum(a, b); });
          continue;
        case Op::kFoldSum: block[0] = Splat(SumLanes<float>(place[0])); continue;
        case Op::kFoldMax: block[0] = FoldMax(place[0]); continue;
        case Op::kAdd: JA_EACH(a + b);
        case Op::kSub: JA_EACH(a - b);
        case Op::kSubFrom: JA_EACH(b - a);
        case Op::kMul: JA_EACH(a * b);
        case Op::kDiv: JA_EACH(a / b);
        case Op::kDivInto: JA_EACH(b / a);
        case Op::kMax: JA_EACH(math::Maximum(a, b));
        case Op::kMin: JA_EACH(math::Minimum(a, b));
        case Op::kLt: JA_EACH(a < b ? yes : no);
        case Op::kLe: JA_EACH(a <= b ? yes : no);
        case Op::kGt: JA_EACH(a > b ? yes : no);
        case Op::kGe: JA_EACH(a >= b ? yes : no);
        case Op::kEq: JA_EACH(a == b ? yes : no);
        case Op::kNe: JA_EACH(a != b ? yes : no);
        case Op::kOr: JA_EACH((Floats)((Words)a | (Words)b));
        case Op::kSelect: {
          const Value other = values_[at->other];
          JA_EACH(a == 0 ? b : other[i]);
        }
        case Op::kNeg: JA_EACH(-a);
        case Op::kAbs: JA_EACH(math::Abs(a));
        case Op::kSquare: JA_EACH(a * a);
        case Op::kNot: JA_EACH(1.0f - a);
        case Op::kEnd: return at + 1;
        default: {
          Floats copy[kVectors];
          JA_UNROLL for (int i = 0; i < kVectors; ++i) copy[i] = block[i];
          ApplyFunction(at->op, copy, kVectors);
          JA_EACH(copy[i]);
        }
      }
#undef JA_EACH
    }
  }

  const Program& program_;
  const int64_t first_row_, end_row_, count_;
  float* const out_;
  const int64_t out_step_;
  const Sums sums_;
  int row_read_count_ = 0, block_read_count_ = 0;
  Read row_reads_[kMaxPlaces], block_reads_[kMaxPlaces];
  Value values_[kMaxPlaces];
  alignas(64) float storage_[kMaxPlaces][kBlockColumns];
};

// Computes the first `columns` outputs of a panel from its sums.
__attribute__((noinline)) void RunAfter(const Matmul& job, int64_t panel, int columns, Range rows, const Sums& sums) {
  const int64_t first = panel * kPanel, outputs = job.layer.outputs;
  Machine(*job.after, rows, first, columns, job.out + rows.begin * outputs + first, outputs, sums).Run();
}

// `out` is where the first of the rows goes.
__attribute__((noinline)) void RunOnRows(const Program& program, Range rows, int64_t width, float* out) {
  Machine(program, rows, 0, width, out, width).Run();
}

// `sums` are `[rows, columns]` without gaps. They and `gains` may be read for up to a block past their ends.
__attribute__((noinline)) void RunOnSums(const Program& program, int64_t rows, Range columns, const float* sums,
                                         const float* gains, float* out, int64_t out_step) {
  const int64_t width = columns.end - columns.begin;
  Machine(program, {0, rows}, columns.begin, width, out, out_step, {sums, width, kStrip, gains}).Run();
}

// The row that a product rounds. It may be put in `scratch`.
JA_INLINE const float* InputRow(const Matmul& job, int64_t row, float* scratch) {
  const int64_t inputs = job.layer.inputs;
  float* computed = job.kept_input ? job.kept_input + row * inputs : scratch;
  if (job.before) RunOnRows(*job.before, {row, row + 1}, inputs, computed);
  const float* values = job.before ? computed : job.x + row * inputs;
  if (!job.rotated) return values;
  Rotate(values, scratch, inputs);
  return scratch;
}
