// Built once per instruction set, with BATON_ISA naming the namespace.
#include "kernels/adapt.h"
#include "kernels/attention.h"
#include "kernels/delta.h"
#include "kernels/experts.h"
#include "kernels/linear.h"
#include "kernels/mamba.h"
#include "kernels/quantize.h"
#include "kernels/rowwise.h"
#include "kernels/sampling.h"

namespace baton::BATON_ISA {

static void run(const Op& op, const Batch& batch, ThreadPool& pool) {
  std::visit([&](const auto& one) { compute(one, batch, pool); }, op);
}

extern constinit const Kernels kernels = {packed_bytes, pack, quantize, run, pick};

}  // namespace baton::BATON_ISA
