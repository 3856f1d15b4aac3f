// The two passes on CPU: threads share out tiles, and the compiler vectorises plain loops.

constexpr int CACHE_LINE = 64;
constexpr int STRIP = 32;      // elements between two rounds of prefetches
constexpr int AHEAD = 256;     // how many elements ahead the update prefetches
constexpr int LANES = 32;      // independent fp32 sums; fixed, so every CPU adds in the same order
constexpr int SUM_RUN = 1024;  // elements summed in fp32 before the sum moves to a double

struct NoHalf {};
INLINE void narrow(float, NoHalf&) {}

INLINE i64 smaller(i64 a, i64 b) { return a < b ? a : b; }

// Prefetching past the end of an array is harmless.
template <class T>
INLINE void prefetch_strip(const T* from) {
  for (u64 byte = 0; byte < STRIP * sizeof(T); byte += CACHE_LINE)
    __builtin_prefetch(reinterpret_cast<const char*>(from) + byte);
}
INLINE void prefetch_strip(const NoHalf*) {}

template <class Grad>
INLINE double run_sum_squares(const Grad* grads, int count) {
  float lanes[LANES] = {};
  int done = 0;
  for (; done + LANES <= count; done += LANES) {
    for (int lane = 0; lane < LANES; lane++) lanes[lane] += widen(grads[done + lane]) * widen(grads[done + lane]);
  }
  float sum = 0;
  for (; done < count; done++) sum += widen(grads[done]) * widen(grads[done]);
  for (int lane = 0; lane < LANES; lane++) sum += lanes[lane];
  return repaired_sum_squares(sum, grads, count);
}

// One partial sum a tile, added in order: the result does not depend on the number of threads.
template <class Grad>
static void sum_squares(const Arguments& args, int threads) {
#pragma omp parallel for schedule(static) num_threads(threads)
  for (i64 tile = 0; tile < args.tile_count; tile++) {
    const i64 index = shard_of_tile(args, tile);
    const Shard& shard = args.shards[index];
    const Grad* grads = static_cast<const Grad*>(args.grads[index]);
    const i64 start = start_of_tile(shard, tile), end = smaller(start + TILE, shard.size);
    double sum = 0;
    for (i64 at = start; at < end; at += SUM_RUN) sum += run_sum_squares(grads + at, int(smaller(SUM_RUN, end - at)));
    args.partials[tile] = sum * shard.norm_weight;
  }
  double total = 0;
  for (i64 tile = 0; tile < args.tile_count; tile++) total += args.partials[tile];
  *args.total = total;
}

template <bool ONLY_MULTIPLY, class Grad, class Half>
INLINE void update_strip(const Grad* grads, float* const* arrays, Half* half, i64 start, i64 count,
                         const float* k, const GradScale& scale) {
#if defined(__clang__)
#pragma clang loop vectorize(assume_safety)
#else
#pragma GCC ivdep
#endif
  for (i64 offset = 0; offset < count; offset++) {
    const i64 i = start + offset;
    float values[ARRAYS];
    for (int a = 0; a < ARRAYS; a++) values[a] = arrays[a][i];
    const float stored = widen(grads[i]);
    apply_rule(k, ONLY_MULTIPLY ? stored * scale.fine : scaled(stored, scale), values);
    for (int a = 0; a < ARRAYS; a++) arrays[a][i] = values[a];
    narrow(values[0], half[i]);
  }
}

template <class Grad, class Half>
static void update_tile(const Arguments& args, i64 index, i64 tile, const GradScale scale) {
  // Local copies, which the compiler knows that no store in the loop can change.
  const Shard shard = args.shards[index];
  float k[COEFFICIENTS];
  choose_coefficients(args, shard, k);
  const Grad* grads = static_cast<const Grad*>(args.grads[index]);
  Half* half = static_cast<Half*>(shard.half);
  // The usual case gives the same numbers in fewer instructions, which counts when the arrays are cached.
  const bool only_multiply = scale.coarse == 1 && !is_finite(scale.limit);

  i64 at = start_of_tile(shard, tile);
  const i64 end = smaller(at + TILE, shard.size);
  for (; at + STRIP <= end; at += STRIP) {
    prefetch_strip(grads + at + AHEAD);
    prefetch_strip(half + at + AHEAD);
    for (int a = 0; a < ARRAYS; a++) prefetch_strip(shard.arrays[a] + at + AHEAD);
    if (only_multiply) update_strip<true>(grads, shard.arrays, half, at, STRIP, k, scale);
    else update_strip<false>(grads, shard.arrays, half, at, STRIP, k, scale);
  }
  update_strip<false>(grads, shard.arrays, half, at, end - at, k, scale);
}

template <class Grad>
static void update(const Arguments& args, int threads) {
  if (!is_finite(*args.total)) return;
  const GradScale scale = grad_scale(args);
#pragma omp parallel for schedule(static) num_threads(threads)
  for (i64 tile = 0; tile < args.tile_count; tile++) {
    const i64 index = shard_of_tile(args, tile);
    switch (args.shards[index].half_kind) {
      case NO_HALF: update_tile<Grad, NoHalf>(args, index, tile, scale); break;
      case HALF_FP32: update_tile<Grad, fp32>(args, index, tile, scale); break;
      case HALF_BF16: update_tile<Grad, bf16>(args, index, tile, scale); break;
      case HALF_FP16: update_tile<Grad, fp16>(args, index, tile, scale); break;
    }
  }
}

#define ENTRY_POINTS(Grad)                                                                                      \
  extern "C" void sum_squares_##Grad(const Arguments* args, int threads) { sum_squares<Grad>(*args, threads); } \
  extern "C" void update_##Grad(const Arguments* args, int threads) { update<Grad>(*args, threads); }

ENTRY_POINTS(fp32)
ENTRY_POINTS(bf16)
ENTRY_POINTS(fp16)
