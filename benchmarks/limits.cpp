// Prints this machine's two limits as JSON: fp32 multiply-adds and memory reads, on all cores, each the best of five.
// Build with: g++ -std=c++20 -O3 -march=native -ffp-contract=fast -pthread
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <thread>
#include <vector>

using Vec = float __attribute__((vector_size(__BIGGEST_ALIGNMENT__)));
const size_t kThreads = std::thread::hardware_concurrency();
volatile float opaque = 0.5f;

// Steps kWays independent values `rounds` times on each thread, and returns steps per second.
template <int kWays, class Step>
double best_rate(size_t rounds, Step step) {
  double best = 0;
  for (int repeat = 0; repeat < 5; ++repeat) {
    const auto began = std::chrono::steady_clock::now();
    std::vector<std::jthread> threads;
    for (size_t thread = 0; thread < kThreads; ++thread) {
      threads.emplace_back([=] {
        Vec values[kWays];
        for (Vec& value : values) value = Vec{} + opaque;
        for (size_t round = 0; round < rounds; ++round)
#pragma GCC unroll 16
          for (int way = 0; way < kWays; ++way)
            values[way] = step(values[way], (thread * kWays + way) * rounds + round);
        for (const Vec& value : values) opaque = std::min(0.5f, value[0]);
      });
    }
    threads.clear();
    const std::chrono::duration<double> took = std::chrono::steady_clock::now() - began;
    best = std::max(best, kThreads * kWays * rounds / took.count());
  }
  return best;
}

int main() {
  const Vec half = Vec{} + opaque;
  const double fmas = best_rate<12>(40'000'000, [half](Vec value, size_t) { return value * half + half; });
  // An odd length keeps the streams out of each other's cache sets.
  const size_t stream_length = (size_t{1} << 30) / sizeof(Vec) / kThreads / 4 - 101;
  const std::vector<Vec> memory(stream_length * kThreads * 4, half);
  const double reads = best_rate<4>(stream_length, [data = memory.data()](Vec sum, size_t i) { return sum + data[i]; });
  std::printf("{\"fp32_gflops\": %.1f, \"read_gb_per_s\": %.1f}\n", fmas * sizeof(Vec) / 2 / 1e9,
              reads * sizeof(Vec) / 1e9);
}
