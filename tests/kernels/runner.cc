// Runs one kernel on arrays from standard input and writes the result to standard output. It needs no XLA, so it
// can be cross-compiled, emulated and sanitized. `test_runner.py` drives it.
#include <cmath>
#include <cstdio>
#include <deque>
#include <string>
#include <thread>
#include <vector>

#include "isa.h"
#include "ops.h"

using namespace jaxaccel;

// Each array is an allocation of its exact size, so that AddressSanitizer sees any step past it.
template <class T>
std::vector<T> Read(int64_t count) {
  std::vector<T> values(count);
  if (count && std::fread(values.data(), sizeof(T), count, stdin) != values.size()) std::exit(2);
  return values;
}

// A stack as Python stores it: codes, scales and exponents.
struct StoredStack {
  StoredStack(int64_t format, int64_t inputs, int64_t outputs, int64_t layers = 1) {
    const Geometry sizes = MakeGeometry(format, inputs, outputs);
    const int64_t columns = outputs <= 96 ? outputs : kPanel;
    codes = Read<uint32_t>(layers * sizes.panels * sizes.code_rows * columns);
    scales = Read<uint16_t>(layers * sizes.panels * sizes.scale_rows * columns);
    exponents = Read<int32_t>(layers);
    stack = {sizes, layers, columns, codes.data(), scales.data(), exponents.data()};
    if (!stack.Open(0, first)) std::exit(4);
  }

  std::vector<uint32_t> codes;
  std::vector<uint16_t> scales;
  std::vector<int32_t> exponents;
  Stack stack;
  WholeLayer first;
};

// format or -1 for floats, `rounds`, images, channels, outputs, groups, the channel step, the fields of both windows,
// and words of code. The program's operands are a row and a residual.
bool ComputeConvolution(const Pool& pool, const std::vector<int64_t>& n, std::vector<float>& out) {
  const auto window = [&](int i) {
    return Window{n[i], n[i + 1], n[i + 2], n[i + 3], n[i + 4], n[i + 5], n[i + 6], n[i + 7], n[i + 8]};
  };
  Convolution job{n[2], n[3], n[4], n[5], window(7), window(16), {nullptr, nullptr, n[6]}, n[1] != 0, {}, {}, {}, 2};
  const int64_t inputs = job.height.taps * job.width.taps * job.channels / job.groups;
  out.resize(job.images * job.height.outputs * job.width.outputs * job.outputs);
  const auto code = Read<int32_t>(n[25]);
  const auto x = Read<float>(job.images * job.height.inputs * job.width.inputs * job.channels);
  const auto row = Read<float>(job.outputs), residual = Read<float>(out.size());
  const auto floats = Read<float>(n[0] < 0 ? inputs * job.outputs : 0);
  const auto packed = n[0] < 0 ? nullptr : std::make_unique<StoredStack>(n[0], inputs, job.outputs);
  const Operand operands[] = {{row.data(), job.outputs, 0}, {residual.data(), job.outputs, job.outputs}};
  Program after;
  if (!ProgramReader(code.data(), code.size(), operands, 2).Read(job.outputs, true, after)) return false;
  job.filter.packed = packed ? &packed->first : nullptr;
  job.filter.floats = floats.data();
  job.x = x.data();
  job.out = out.data();
  job.after = &after;
  return RunConvolution(pool, job);
}

// format, rows, inputs, words of code, weights, each one's width, each operand's rows and columns, and `rotated`.
// The results lie one after the other, and the kept input is the last.
bool ComputeProducts(const Pool& pool, const std::vector<int64_t>& n, std::vector<float>& out) {
  const int64_t rows = n[1], inputs = n[2], weights = n[4];
  const auto code = Read<int32_t>(n[3]);
  std::vector<std::vector<float>> arrays, results;
  std::vector<Operand> operands;
  for (size_t i = 5 + weights; i + 1 < n.size(); i += 2) {
    operands.push_back({arrays.emplace_back(Read<float>(n[i] * n[i + 1])).data(), n[i + 1], n[i] == 1 ? 0 : n[i + 1]});
  }
  ProgramReader reader(code.data(), code.size(), operands.data(), operands.size());
  std::vector<Program> programs(weights + 1);
  if (!reader.Read(inputs, false, programs[0])) return false;
  std::deque<StoredStack> stored;
  std::vector<Matmul> jobs;
  for (int64_t i = 0; i < weights; ++i) {
    if (!reader.Read(n[5 + i], true, programs[i + 1])) return false;
    const Layer& layer = stored.emplace_back(n[0], inputs, n[5 + i]).first;
    jobs.push_back({layer, rows, nullptr, results.emplace_back(rows * layer.outputs).data(), nullptr});
  }
  jobs[0].kept_input = results.emplace_back(rows * inputs).data();
  jobs[0].rotated = n.back();
  if (!RunProducts(pool, jobs.data(), weights, programs.data())) return false;
  for (const auto& result : results) out.insert(out.end(), result.begin(), result.end());
  return true;
}

// For each of the six arrays its rank and each axis's letter and size; then the elements of k and v, and five flags.
bool ComputeStridedAttention(const Pool& pool, const std::vector<int64_t>& numbers, std::vector<float>& out) {
  using Job = StridedAttention;
  auto next = numbers.begin();
  std::array<std::vector<int64_t>, Job::kOut + 1> shapes;
  int64_t counts[Job::kOut + 1];
  std::string letters;
  for (int array = 0; array <= Job::kOut; ++array) {
    counts[array] = 1;
    if (array) letters += ',';
    for (int64_t rank = *next++; rank > 0; --rank) {
      letters += static_cast<char>(*next++);
      counts[array] *= shapes[array].emplace_back(*next++);
    }
  }
  Job job;
  if (!job.SetAxes(letters, shapes).empty()) return false;
  job.k_element = static_cast<Element>(*next++);
  job.v_element = static_cast<Element>(*next++);
  const auto q = Read<float>(counts[Job::kQ]);
  const auto k = Read<char>(counts[Job::kK] * (job.k_element == Element::kFloat32 ? 4 : 2));
  const auto v = Read<char>(counts[Job::kV] * (job.v_element == Element::kFloat32 ? 4 : 2));
  const auto bias = Read<float>(counts[Job::kBias]);
  const auto mask = Read<uint8_t>(counts[Job::kMask]);
  const auto scalars = Read<float>(3);
  out.resize(counts[Job::kOut]);
  job.q = q.data();
  job.k = k.data();
  job.v = v.data();
  job.bias = *next++ ? bias.data() : nullptr;
  job.mask = *next++ ? mask.data() : nullptr;
  job.out = out.data();
  job.scale = scalars[0];
  job.cap = scalars[1];
  job.fill = scalars[2];
  job.capped = *next++;
  job.bias_after_mask = *next++;
  job.rounded = *next++;
  return RunStridedAttention(pool, job);
}

bool Compute(const Pool& pool, const std::string& op, const std::vector<int64_t>& n, std::vector<float>& out) {
  if (op == "matmul") {  // format, mode, rows, inputs, outputs, and layers if each row picks one
    const auto mode = static_cast<MatmulMode>(n[1]);
    const bool transposed = mode == MatmulMode::kTransposed;
    const auto x = Read<float>(n[2] * n[transposed ? 4 : 3]);
    const StoredStack weight(n[0], n[3], n[4], n.size() > 5 ? n[5] : 1);
    out.resize(n[2] * n[transposed ? 3 : 4]);
    if (n.size() == 5) return RunMatmul(pool, mode, weight.first, n[2], x.data(), out.data());
    return RunGroupedMatmul(pool, mode, weight.stack, Read<int32_t>(n[2]).data(), n[2], 1, x.data(), out.data());
  }
  if (op == "convolution") return ComputeConvolution(pool, n, out);
  if (op == "products") return ComputeProducts({pool.threads, pool.schedule, true}, n, out);
  if (op == "append") {  // queries, heads, head_size, pairs: one key head, into an empty cache that they fill
    const auto qkv = Read<float>(n[0] * (n[1] + 2) * n[2]);
    const auto cos = Read<float>(n[0] * n[3]), sin = Read<float>(cos.size());
    std::vector<uint16_t> k(n[0] * n[2]), v(k.size());
    const int32_t length = n[0];
    out.resize(n[0] * n[1] * n[2]);
    const Append append{qkv.data(), cos.data(), sin.data(), n[3], out.data(), k.data(), v.data()};
    return RunAttention(pool, {1, n[0], n[1], n[0], 1, n[2], true, 1 / std::sqrt(float(n[2])), Element::kFloat16,
                               out.data(), k.data(), v.data(), &length, out.data(), true}, &append);
  }
  if (op == "strided_attention") return ComputeStridedAttention(pool, n, out);
  if (op == "attention") {  // batch, queries, heads, slots, kv_heads, head_size, causal, element
    const auto element = static_cast<Element>(n[7]);
    const int64_t bytes = n[0] * n[3] * n[4] * n[5] * (element == Element::kFloat32 ? 4 : 2);
    const auto q = Read<float>(n[0] * n[1] * n[2] * n[5]);
    const auto k = Read<char>(bytes), v = Read<char>(bytes);
    const auto lengths = Read<int32_t>(n[0]);
    out.resize(q.size());
    return RunAttention(pool, {n[0], n[1], n[2], n[3], n[4], n[5], n[6] != 0, 1 / std::sqrt(float(n[5])), element,
                               q.data(), k.data(), v.data(), lengths.data(), out.data()});
  }
  const auto x = Read<float>(n[0] * n[1]), weight = Read<float>(n[1]);  // rows, size
  out.resize(x.size());
  return RunRmsNorm(pool, n[0], n[1], x.data(), weight.data(), 1e-6f, out.data());
}

int main(int argc, char** argv) {
  if (argc < 3 || !jaxaccel_select_isa(argv[1])) return 3;
  std::vector<int64_t> numbers;
  for (int i = 3; i < argc; ++i) numbers.push_back(std::stoll(argv[i]));
  std::vector<std::thread> threads;
  std::vector<float> out;
  const Pool pool{5, [&](std::function<void()> work) { threads.emplace_back(work); }};
  const bool done = Compute(pool, argv[2], numbers, out);
  for (std::thread& thread : threads) thread.join();
  return done && std::fwrite(out.data(), sizeof(float), out.size(), stdout) == out.size() ? 0 : 4;
}
