// The Python face of the kernels: record ops once, then replay them without the GIL.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>
#include <sys/auxv.h>

#include <functional>
#include <stdexcept>

#include "ops.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace baton {

// clang-format off
namespace baseline { extern const Kernels kernels; }
namespace avx2 { extern const Kernels kernels; }
namespace avx512 { extern const Kernels kernels; }
namespace avx512vnni { extern const Kernels kernels; }
namespace neon { extern const Kernels kernels; }
namespace neondot { extern const Kernels kernels; }
// clang-format on

namespace {

// Those that this processor runs, fastest first.
std::vector<std::pair<std::string, const Kernels*>> usable_kernels() {
#if defined(__aarch64__)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) return {{"neondot", &neondot::kernels}, {"neon", &neon::kernels}};
  return {{"neon", &neon::kernels}};
#else
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && __builtin_cpu_supports("bmi2");
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                      __builtin_cpu_supports("avx512vl");
  std::vector<std::pair<std::string, const Kernels*>> usable;
  if (avx512 && __builtin_cpu_supports("avx512vnni")) usable.emplace_back("avx512vnni", &avx512vnni::kernels);
  if (avx512) usable.emplace_back("avx512", &avx512::kernels);
  if (avx2) usable.emplace_back("avx2", &avx2::kernels);
  usable.emplace_back("baseline", &baseline::kernels);
  return usable;
#endif
}

const Kernels& kernels_named(const std::string& name) {
  for (const auto& [usable, kernels] : usable_kernels())
    if (usable == name) return *kernels;
  throw std::invalid_argument("this processor cannot run the " + name + " kernels");
}

void require(bool holds, const char* what) {
  if (!holds) throw std::invalid_argument(what);
}

struct Machine {
  Machine(const std::string& instruction_set, int threads) : kernels(kernels_named(instruction_set)), pool(threads) {}
  const Kernels& kernels;
  ThreadPool pool;
  // Both are for another thread, while a program runs.
  std::atomic<bool> interrupted{false};
  std::atomic<uint64_t> ops_done{0};
};

// A program keeps pointers into the arrays that it is given: the caller keeps those alive and sizes them.
class Program {
 public:
  explicit Program(Machine& machine) : machine_(machine) {}

  template <class Op>
  void add(void (*const Kernels::*kernel)(const Op&, const Batch&, ThreadPool&), Op op) {
    ops_.push_back([op, call = machine_.kernels.*kernel](const Batch& batch, ThreadPool& pool) {
      check(op, batch);
      call(op, batch, pool);
    });
  }

  void run(const Batch& batch) {
    nb::gil_scoped_release released;
    FlushDenormals flush;
    for (const auto& op : ops_) {
      if (machine_.interrupted) return;
      op(batch, machine_.pool);
      machine_.ops_done.fetch_add(1, std::memory_order_relaxed);
    }
  }

 private:
  // Token ids come from clients and become addresses, so they are checked once more here.
  static void check(const Embed& op, const Batch& batch) {
    const int32_t* ids = op.by_position ? batch.positions : batch.tokens;
    for (int row = 0; row < batch.rows; ++row)
      require(ids[row] >= 0 && ids[row] < op.table.outputs, "a token or position is outside its embedding table");
  }
  static void check(const auto&, const Batch&) {}

  Machine& machine_;
  std::vector<std::function<void(const Batch&, ThreadPool&)>> ops_;
};

using RowsArray = nb::ndarray<float, nb::ndim<2>, nb::device::cpu>;
using Floats = nb::ndarray<const float, nb::c_contig, nb::device::cpu>;
using Ints = nb::ndarray<const int32_t, nb::c_contig, nb::device::cpu>;
using Bytes = nb::ndarray<const uint8_t, nb::c_contig, nb::device::cpu>;
using StateArray = nb::ndarray<uint8_t, nb::ndim<2>, nb::device::cpu>;

Rows rows(const RowsArray& array) { return {array.data(), array.stride(0), static_cast<int>(array.shape(1))}; }
const float* floats(const std::optional<Floats>& array) { return array ? array->data() : nullptr; }
LayerState state(const StateArray& array) { return {reinterpret_cast<std::byte*>(array.data()), array.stride(0)}; }

Matrix placed(Matrix matrix, const Bytes& memory) {
  matrix.data = reinterpret_cast<std::byte*>(const_cast<uint8_t*>(memory.data()));
  return matrix;
}

using AdjustmentFields = std::tuple<Ints, size_t, float, float, float, Ints, Floats, Ints>;
using PickFields = std::tuple<int32_t, float, int32_t, float, double, int32_t, float, std::optional<AdjustmentFields>>;
using PickedFields = std::tuple<int32_t, float, std::vector<std::pair<int32_t, float>>>;

Adjustment adjustment(const AdjustmentFields& fields, int width, int vocab_size) {
  const auto& [history, output_from, repetition, presence, frequency, biased, biases, allowed] = fields;
  const auto tokens = [&](const Ints& array) {
    const std::span ids(array.data(), array.size());
    for (const int id : ids) require(id >= 0 && id < width, "a token is outside the vocabulary");
    return ids;
  };
  require(output_from <= history.size() && biased.size() == biases.size(), "an adjustment's lengths disagree");
  require(!allowed.size() || 32 * static_cast<int>(allowed.size()) >= vocab_size, "a mask is too short");
  const auto all = tokens(history);
  return {all,       all.subspan(output_from), repetition,    presence,
          frequency, tokens(biased),           biases.data(), {allowed.data(), allowed.size()}};
}

std::vector<PickedFields> pick(Machine& machine, const RowsArray& logits, int vocab_size,
                               const std::vector<PickFields>& fields) {
  require(fields.size() <= logits.shape(0), "there are more picks than rows of logits");
  require(vocab_size > 0 && vocab_size <= static_cast<int>(logits.shape(1)), "the vocabulary is wider than the logits");
  nb::gil_scoped_release released;
  FlushDenormals flush;
  std::vector<Pick> picks;
  for (const auto& [known_token, temperature, top_k, top_p, uniform, top_logprobs, min_p, change] : fields) {
    require(known_token < static_cast<int>(logits.shape(1)), "a token is outside the vocabulary");
    picks.push_back({known_token, temperature, top_k, top_p, uniform, top_logprobs, min_p, {}});
    if (change) picks.back().adjustment = adjustment(*change, logits.shape(1), vocab_size);
  }
  std::vector<Picked> picked(picks.size());
  machine.kernels.pick(rows(logits), vocab_size, picks.size(), picks.data(), picked.data(), machine.pool);
  std::vector<PickedFields> results;
  for (const Picked& one : picked) {
    auto& top = std::get<2>(results.emplace_back(one.token, one.logprob, 0));
    for (int rank = 0; rank < one.top_count; ++rank) top.emplace_back(one.top_tokens[rank], one.top_logprobs[rank]);
  }
  return results;
}

void bind_program(nb::module_& module) {
  using MaybeFloats = std::optional<Floats>;
  nb::class_<Program>(module, "Program")
      .def(nb::init<Machine&>(), nb::keep_alive<1, 2>())
      .def(
          "embed",
          [](Program& self, RowsArray out, Matrix table, Bytes memory, bool by_position, bool accumulate, float scale) {
            self.add(&Kernels::embed, Embed{rows(out), placed(table, memory), by_position, accumulate, scale});
          })
      .def(
          "norm",
          [](Program& self, RowsArray x, RowsArray out, std::optional<RowsArray> gate, Floats weight, MaybeFloats bias,
             int group_width, float epsilon, bool centered, bool accumulate) {
            self.add(&Kernels::norm, Norm{rows(x), rows(out), gate ? rows(*gate) : Rows{}, weight.data(), floats(bias),
                                          group_width, epsilon, centered, accumulate});
          },
          "x"_a, "out"_a, "gate"_a.none(), "weight"_a, "bias"_a.none(), "group_width"_a, "epsilon"_a, "centered"_a,
          "accumulate"_a)
      .def(
          "linear",
          [](Program& self, RowsArray x, RowsArray out, Matrix matrix, Bytes memory, MaybeFloats bias,
             Activation activation, bool accumulate, float scale) {
            self.add(&Kernels::linear,
                     Linear{rows(x), rows(out), placed(matrix, memory), floats(bias), activation, accumulate, scale});
          },
          "x"_a, "out"_a, "matrix"_a, "memory"_a, "bias"_a.none(), "activation"_a, "accumulate"_a, "scale"_a)
      .def("rope_angles",
           [](Program& self, RowsArray out, Floats frequencies, float scale) {
             self.add(&Kernels::rope_angles, RopeAngles{rows(out), frequencies.data(), scale});
           })
      .def("rope",
           [](Program& self, RowsArray x, RowsArray angles) { self.add(&Kernels::rope, Rope{rows(x), rows(angles)}); })
      .def("attention",
           [](Program& self, RowsArray q, RowsArray k, RowsArray v, RowsArray out, StateArray pages, int head_dim,
              int page_tokens, int window_tokens, float scale) {
             self.add(&Kernels::attention, Attention{rows(q), rows(k), rows(v), rows(out), state(pages), head_dim,
                                                     page_tokens, window_tokens, scale});
           })
      .def(
          "convolution",
          [](Program& self, RowsArray x, RowsArray out, StateArray slots, Floats weight, MaybeFloats bias) {
            self.add(&Kernels::convolution, Convolution{rows(x), rows(out), state(slots), weight.data(), floats(bias),
                                                        static_cast<int>(weight.shape(0))});
          },
          "x"_a, "out"_a, "slots"_a, "weight"_a, "bias"_a.none())
      .def("scan",
           [](Program& self, RowsArray x, RowsArray b, RowsArray c, RowsArray dt, RowsArray out, StateArray slots,
              Floats a, Floats d, Floats dt_bias, int state_size, float dt_min, float dt_max) {
             self.add(&Kernels::scan, Scan{rows(x), rows(b), rows(c), rows(dt), rows(out), state(slots), a.data(),
                                           d.data(), dt_bias.data(), state_size, dt_min, dt_max});
           })
      .def("run",
           [](Program& self, Ints tokens, Ints positions, Ints spans, Ints pages) {
             self.run({static_cast<int>(tokens.size()), tokens.data(), positions.data(),
                       static_cast<int>(spans.nbytes() / sizeof(Span)), reinterpret_cast<const Span*>(spans.data()),
                       pages.data()});
           })
      .def("run_rows", [](Program& self, int count) { self.run({count, nullptr, nullptr, 0, nullptr, nullptr}); });
}

}  // namespace
}  // namespace baton

NB_MODULE(_native, module) {
  using namespace baton;
  // A worker exits with its model still loaded.
  nb::set_leak_warnings(false);
  module.def("instruction_sets", [] {
    std::vector<std::string> names;
    for (const auto& usable : usable_kernels()) names.push_back(usable.first);
    return names;
  });
  nb::enum_<WeightType>(module, "WeightType")
      .value("float32", WeightType::float32)
      .value("float16", WeightType::float16)
      .value("bfloat16", WeightType::bfloat16)
      .value("int8", WeightType::int8);
  nb::enum_<Activation>(module, "Activation")
      .value("none", Activation::none)
      .value("silu", Activation::silu)
      .value("gelu_tanh", Activation::gelu_tanh);
  nb::class_<Matrix>(module, "Matrix")
      .def("__init__", [](Matrix* self, WeightType type, int outputs, int inputs, bool gated) {
        new (self) Matrix{nullptr, type, outputs, inputs, gated};
      });
  nb::class_<Machine>(module, "Machine")
      .def(nb::init<const std::string&, int>())
      .def_prop_rw(
          "interrupted", [](Machine& self) { return self.interrupted.load(); },
          [](Machine& self, bool value) { self.interrupted = value; })
      .def_prop_ro("ops_done", [](Machine& self) { return self.ops_done.load(); })
      .def("packed_bytes", [](Machine& self, Matrix matrix) { return self.kernels.packed_bytes(matrix); })
      .def("pack",
           [](Machine& self, Matrix matrix, Bytes source, nb::ndarray<uint8_t, nb::c_contig> memory) {
             require(memory.size() >= self.kernels.packed_bytes(matrix), "the packed matrix does not fit");
             nb::gil_scoped_release released;
             matrix.data = reinterpret_cast<std::byte*>(memory.data());
             self.kernels.pack(matrix, reinterpret_cast<const std::byte*>(source.data()), self.pool);
           })
      .def("pick", pick);
  bind_program(module);
}
