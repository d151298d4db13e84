// A float32 product of small blocks, for float activations and for attention.

struct Strided {
  const float* data;
  int64_t row_step, depth_step;
};

template <int kRows, int kVectors>
JA_INLINE void GemmTile(Strided a, const float* b, int64_t b_step, float* c, int64_t c_step, int64_t depth) {
  Floats sums[kRows][kVectors] = {};
  for (int64_t k = 0; k < depth; ++k, a.data += a.depth_step, b += b_step) {
    Floats w[kVectors];
    JA_UNROLL for (int n = 0; n < kVectors; ++n) w[n] = Load<Floats>(b + n * kLanes);
    JA_UNROLL for (int m = 0; m < kRows; ++m) {
      JA_UNROLL for (int n = 0; n < kVectors; ++n) sums[m][n] += w[n] * a.data[m * a.row_step];
    }
  }
  JA_UNROLL for (int m = 0; m < kRows; ++m) {
    JA_UNROLL for (int n = 0; n < kVectors; ++n) {
      float* to = c + m * c_step + n * kLanes;
      Store(to, Load<Floats>(to) + sums[m][n]);
    }
  }
}

// c[rows, columns] += a[rows, depth] * b[depth, columns]. It touches b and c up to a whole vector of columns.
void Gemm(Strided a, const float* b, int64_t b_step, float* c, int64_t c_step, int64_t rows, int64_t depth,
          int64_t columns) {
  constexpr int kRows = 6;  // nothing is unpacked here, which leaves registers for two more rows
  for (int64_t column = 0; column < columns; column += kStrip) {
    WithCount<kTileVectors>(CeilDiv(columns - column, kLanes), [&](auto vectors) {
      for (int64_t row = 0; row < rows; row += kRows) {
        WithCount<kRows>(rows - row, [&](auto height) {
          const Strided a_rows{a.data + row * a.row_step, a.row_step, a.depth_step};
          float* tile = c + row * c_step + column;
          GemmTile<height.value, decltype(vectors)::value>(a_rows, b + column, b_step, tile, c_step, depth);
        });
      }
    });
  }
}
