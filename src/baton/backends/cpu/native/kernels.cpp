// Built once per instruction set, with BATON_ISA naming the namespace.
#include "kernels/attention.h"
#include "kernels/linear.h"
#include "kernels/mamba.h"
#include "kernels/rowwise.h"
#include "kernels/sampling.h"

namespace baton::BATON_ISA {

extern const Kernels kernels;
constinit const Kernels kernels = {packed_bytes, pack,      embed,       norm, linear, rope_angles,
                                   rope,         attention, convolution, scan, pick};

}  // namespace baton::BATON_ISA
