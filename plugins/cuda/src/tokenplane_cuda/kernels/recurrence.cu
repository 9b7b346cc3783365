// GatedDelta and SelectiveScan, for lines of up to LENGTH. The grid is [sequences, heads, parts of a head].
//
// A head's state is a set of independent lines: its columns for the delta rule, and its rows for the scan. For each
// token a line fades, gains a multiple of the key (k, or B), and is multiplied by the query (q, or C). Eight lanes keep
// two lines in registers from a sequence's first row to its last, so the state is read once and written once. The
// inputs of a run of tokens are prepared together, in shared memory.
#include "cooperation.cuh"
#include "states.cuh"

constexpr int kWarps = 4, kLineLanes = 8, kBlockLines = 2 * 32 * kWarps / kLineLanes;
constexpr int kQuads = LENGTH / kLineLanes / 4;
constexpr int kRun = 16;
static_assert(kBlockLines == 32, "a warp stages one value a lane");

enum Rule { kDelta, kScan };

struct Recurrence {
  Matrix x, out;
  Matrix time, b;  // `time` is a, or dt.
  Matrix a_log, dt_bias, d;
  float* state;
  int lines, length, heads_per_group;
  int queries_at, keys_at, values_at;  // Columns of x.
  float shortest, longest;             // The limits of a time step.
};

struct alignas(16) Token {
  float query[LENGTH], key[LENGTH], values[kBlockLines];
  float decay, gain;
};

// A thread's part of its two lines. Neighbouring lanes have neighbouring quads, so shared memory has no conflicts.
struct Lines {
  Floats<4> at[2][kQuads];

  static DEVICE int first_line() { return threadIdx.x / kLineLanes * 2; }
  static DEVICE int start_of(int quad) { return 4 * (quad * kLineLanes + threadIdx.x % kLineLanes); }
  static DEVICE Floats<4> quad_of(const float* vector, int quad) {
    return *reinterpret_cast<const Floats<4>*>(vector + start_of(quad));
  }

  DEVICE Floats<2> times(const float* vector) const {
    Floats<2> even = {}, odd = {};
#pragma unroll
    for (int quad = 0; quad < kQuads; ++quad) {
      const Floats<4> factors = quad_of(vector, quad);
#pragma unroll
      for (int i = 0; i < 8; ++i) (i % 2 ? odd : even)[i / 4] += at[i / 4][quad][i % 4] * factors[i % 4];
    }
    return {reduce_lanes<kLineLanes>(even[0] + odd[0], Sum{}), reduce_lanes<kLineLanes>(even[1] + odd[1], Sum{})};
  }

  DEVICE void update(float decay, const float* key, const Floats<2>& changes) {
#pragma unroll
    for (int quad = 0; quad < kQuads; ++quad) {
      const Floats<4> factors = quad_of(key, quad);
#pragma unroll
      for (int i = 0; i < 8; ++i)
        at[i / 4][quad][i % 4] = at[i / 4][quad][i % 4] * decay + changes[i / 4] * factors[i % 4];
    }
  }
};

// Moves neighbouring floats between memory and registers, in one instruction.
template <bool kStore, int kCount>
DEVICE void transfer(float* address, Floats<kCount>& values) {
  if constexpr (kStore) {
    *reinterpret_cast<Floats<kCount>*>(address) = values;
  } else {
    values = *reinterpret_cast<Floats<kCount>*>(address);
  }
}

template <Rule kRule, bool kStore>
DEVICE void transfer(const Recurrence& k, float* state, int line, Lines& held) {
  const bool is_aligned = kRule == kDelta ? k.lines % 2 == 0 : k.length % 4 == 0;
  if (line >= k.lines) return;
  if (is_aligned) {
#pragma unroll
    for (int quad = 0; quad < kQuads; ++quad) {
      const int start = Lines::start_of(quad);
#pragma unroll
      for (int i = 0; i < (kRule == kDelta ? 4 : 2); ++i) {
        if constexpr (kRule == kDelta) {
          Floats<2> pair = {held.at[0][quad][i], held.at[1][quad][i]};
          if (start + i < k.length) transfer<kStore>(state + (start + i) * k.lines + line, pair);
          held.at[0][quad][i] = pair[0], held.at[1][quad][i] = pair[1];
        } else if (start < k.length && line + i < k.lines) {
          transfer<kStore>(state + (line + i) * k.length + start, held.at[i][quad]);
        }
      }
    }
    return;
  }
#pragma unroll
  for (int i = 0; i < 8 * kQuads; ++i) {
    const int own = line + i % 2, along = Lines::start_of(i / 8) + i / 2 % 4;
    if (own >= k.lines || along >= k.length) continue;
    float &value = held.at[i % 2][i / 8][i / 2 % 4],
          &stored = state[kRule == kDelta ? along * k.lines + own : own * k.length + along];
    (kStore ? stored : value) = kStore ? value : stored;
  }
}

// A warp takes every fourth token, and has the loads of all of them in flight before it uses any.
template <Rule kRule>
DEVICE void stage_vectors(const Recurrence& k, int first_row, int count, Token* tokens) {
  constexpr int kEach = kRun / kWarps, kPerLane = LENGTH / 32;
  const int group = blockIdx.y / k.heads_per_group * k.length, line = blockIdx.z * kBlockLines + lane_index();
  float queries[kEach][kPerLane] = {}, keys[kEach][kPerLane] = {}, values[kEach] = {};
  with_dtype(k.x, [&](const Matrix x) {
#pragma unroll
    for (int t = 0; t < kEach; ++t) {
      const int row = first_row + t * kWarps + warp_index();
      if (row >= first_row + count) break;
      values[t] = x.get(row, k.values_at + blockIdx.y * k.lines + min(line, k.lines - 1));
#pragma unroll
      for (int i = 0; i < kPerLane; ++i) {
        const int along = group + min(32 * i + lane_index(), k.length - 1);
        queries[t][i] = x.get(row, k.queries_at + along), keys[t][i] = x.get(row, k.keys_at + along);
      }
    }
  });
#pragma unroll
  for (int t = 0; t < kEach; ++t) {
    if (t * kWarps + warp_index() >= count) break;
    float query_squares = 0, key_squares = 0, query_scale = 1, key_scale = 1;
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      if (32 * i + lane_index() >= k.length) queries[t][i] = keys[t][i] = 0;
      query_squares += queries[t][i] * queries[t][i], key_squares += keys[t][i] * keys[t][i];
    }
    if constexpr (kRule == kDelta) {
      query_scale = rsqrtf((reduce_lanes<32>(query_squares, Sum{}) + 1e-6f) * k.length);
      key_scale = rsqrtf(reduce_lanes<32>(key_squares, Sum{}) + 1e-6f);
    }
    Token& token = tokens[t * kWarps + warp_index()];
    token.values[lane_index()] = values[t];
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      token.query[32 * i + lane_index()] = queries[t][i] * query_scale;
      token.key[32 * i + lane_index()] = keys[t][i] * key_scale;
    }
  }
}

template <Rule kRule>
DEVICE void stage_gates(const Recurrence& k, int row, Token& token) {
  const int head = blockIdx.y;
  const float time = k.time.get(row, head) + k.dt_bias.get(0, head);
  const float free = fmaxf(time, 0) + log1pf(exponential(-fabsf(time)));
  const float step = free < k.shortest ? k.shortest : free > k.longest ? k.longest : free;  // NaN stays NaN.
  token.decay = exponential(-exponential(k.a_log.get(0, head)) * step);
  token.gain = kRule == kDelta ? sigmoid(k.b.get(row, head)) : step;
}

template <Rule kRule>
DEVICE void advance(const Recurrence& k, const StateBatch& batch) {
  __shared__ Token tokens[kRun];
  await_previous_kernel();
  const Span span = batch.span(blockIdx.x);
  if (span.rows == 0) return;
  const int head = blockIdx.y, own = Lines::first_line(), line = blockIdx.z * kBlockLines + own;
  const bool warp_has_lines = blockIdx.z * kBlockLines + warp_index() * (kBlockLines / kWarps) < k.lines;
  float* const state = k.state + (size_t(span.slot) * gridDim.y + head) * k.lines * k.length;
  const float skip = kRule == kScan ? k.d.get(0, head) : 0;
  Lines held = {};
  if (!span.fresh) transfer<kRule, false>(k, state, line, held);

  for (int done = 0; done < span.rows; done += kRun) {
    const int first_row = span.start + done, count = min(kRun, span.rows - done);
    // The last warp has the fewest tokens, and none in a decode step.
    if (warp_index() == kWarps - 1 && lane_index() < count) {
      stage_gates<kRule>(k, first_row + lane_index(), tokens[lane_index()]);
    }
    stage_vectors<kRule>(k, first_row, count, tokens);
    __syncthreads();
    for (int t = 0; warp_has_lines && t < count; ++t) {
      const Token& token = tokens[t];
      const Floats<2> values = *reinterpret_cast<const Floats<2>*>(token.values + own);
      Floats<2> changes = values;
      if constexpr (kRule == kDelta) {
        const Floats<2> recalled = held.times(token.key);
        changes = {values[0] - token.decay * recalled[0], values[1] - token.decay * recalled[1]};
      }
      held.update(token.decay, token.key, {token.gain * changes[0], token.gain * changes[1]});
      const Floats<2> results = held.times(token.query);
      const int part = threadIdx.x % kLineLanes;  // The first two lanes each store a line's result.
      float result = part ? results[1] : results[0];
      if constexpr (kRule == kScan) result += skip * (part ? values[1] : values[0]);
      if (part < 2 && line + part < k.lines) k.out.set(first_row + t, head * k.lines + line + part, result);
    }
    __syncthreads();
  }
  transfer<kRule, true>(k, state, line, held);
}

extern "C" __global__ void __launch_bounds__(32 * kWarps)
    gated_delta(const __grid_constant__ Recurrence k, StateBatch batch) {
  advance<kDelta>(k, batch);
}

extern "C" __global__ void __launch_bounds__(32 * kWarps)
    selective_scan(const __grid_constant__ Recurrence k, StateBatch batch) {
  advance<kScan>(k, batch);
}
