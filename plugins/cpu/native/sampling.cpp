// Edits each row of logits, and draws a column from it. Core's `Sample` is the specification.
#include <cfloat>
#include <cmath>

#include "program.h"
#include "ranking.h"
#include "selection.h"

namespace tp {

struct Settings {
  float temperature, top_p, min_p, repetition, presence, frequency;
};

// The buffers of `Sample`. Those that it lacks are null.
struct Sampling {
  const float* x;
  const Settings* settings;
  const int32_t* top_k;
  const uint32_t* keys;
  const int32_t* counters;
  uint32_t* counts;
  const int32_t* count_rows;
  const int32_t* recent;
  const float* biases;
  const int32_t* bias_rows;
  const uint32_t* masks;
  const int32_t* mask_rows;
  int32_t* out;
  int32_t width, recent_width;
};

namespace {

// One row's rows of the tables. Each may be null.
struct Edits {
  const uint32_t* counts;
  const float* biases;
  const uint32_t* mask;

  bool is_empty() const { return !counts && !biases && !mask; }
};

// A thread's memory for one row.
struct Scratch {
  static constexpr int kArrays = 5;
  // The floats from one array to the next: a row, and a cache line to spare.
  static size_t pitch(int width) { return (ceil_div(width, 16) + 1) * 16; }

  float* edited;
  CandidateStore kept, spare;

  Scratch(float* memory, size_t pitch)
      : edited(memory), kept{memory + pitch, memory + 2 * pitch}, spare{memory + 3 * pitch, memory + 4 * pitch} {}
};

template <class T>
T* table_row(T* table, const int32_t* table_rows, int64_t row, int width) {
  return table && table_rows[row] >= 0 ? table + int64_t{table_rows[row]} * width : nullptr;
}

// `count` values of 32 bits, which may be more than there are lanes. The other lanes are 0.
template <class Vector>
TP_INLINE Vector load_some(const void* from, int count) {
  if (count >= kLanes) return load_as<Vector>(from);
  Vector value{};
  std::memcpy(&value, from, 4 * count);
  return value;
}

TP_INLINE Floats penalise(Floats logits, Ints counts, const Settings& settings) {
  if (!any(counts != 0)) return logits;
  const Floats scaled = logits > 0.0f ? logits / settings.repetition : logits * settings.repetition;
  const Floats times = __builtin_convertvector(counts >> 1, Floats);
  const Floats loss = times > 0.0f ? settings.presence + settings.frequency * times : Floats{};
  return counts != 0 ? scaled - loss : logits;
}

// Writes the edited logits, with minus infinity where the mask forbids a column. Returns the largest.
float edit(const float* x, int width, Edits edits, Settings settings, float* out) {
  Words lane_bits;
  for (int lane = 0; lane < kLanes; ++lane) lane_bits[lane] = 1u << lane;
  Floats peaks = splat(-INFINITY);
  const auto edit_vector = [&](unsigned i, int count) TP_INLINE_LAMBDA {
    Floats logits = load_some<Floats>(x + i, count);
    if (edits.counts) logits = penalise(logits, load_some<Ints>(edits.counts + i, count), settings);
    if (edits.biases) logits += load_some<Floats>(edits.biases + i, count);
    logits = maximum(logits < FLT_MAX ? logits : splat(FLT_MAX), splat(-FLT_MAX));
    if (edits.mask || count < kLanes) {
      const uint32_t allowed = (edits.mask ? edits.mask[i / 32] >> i % 32 : ~0u) & ((1u << count) - 1);
      logits = (lane_bits & allowed) != 0 ? logits : splat(-INFINITY);
    }
    store(out + i, logits);
    peaks = maximum(peaks, logits);
  };
  int i = 0;
  for (; i + kLanes <= width; i += kLanes) edit_vector(i, kLanes);
  if (i < width) edit_vector(i, width - i);
  return max_lanes(peaks);
}

// `counts`, or else a copy in `spare` that holds the recent columns too.
const uint32_t* with_recent(const uint32_t* counts, int width, const int32_t* recent, int size, uint32_t* spare) {
  if (std::all_of(recent, recent + size, [](int32_t column) { return column < 0; })) return counts;
  std::memcpy(spare, counts, sizeof(uint32_t) * width);
  for (int i = 0; i < size; ++i) {
    if (recent[i] >= 0) spare[recent[i]] += 2;
  }
  return spare;
}

// SplitMix64's output, as a fraction from 0 up to 1.
double uniform(const uint32_t* key, int32_t counter) {
  uint64_t bits = (uint64_t{key[1]} << 32 | key[0]) + uint64_t(counter) * 0x9E3779B97F4A7C15;
  bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9;
  bits = (bits ^ bits >> 27) * 0x94D049BB133111EB;
  return ((bits ^ bits >> 31) >> 32) * 0x1p-32;
}

// Writes the k largest values into the scratch's kept values, in no order.
Candidates largest(const Candidates& all, int k, const Scratch& scratch) {
  const float last = locate(all, k - 1, scratch.spare).value;
  const Candidates above = keep(all, {scratch.kept.values, nullptr}, 0, [=](Floats values) { return values > last; });
  std::fill(scratch.kept.values + above.size, scratch.kept.values + k, last);
  return {scratch.kept.values, nullptr, k, double(k)};
}

Candidates weigh(Candidates candidates, float peak, float temperature, float* weights) {
  const float gain = 1 / temperature;
  const double total =
      sum_over(candidates.values, candidates.size, -INFINITY, [=](int i, Floats values) TP_INLINE_LAMBDA {
        const Floats weight = exp((values - peak) * gain);
        store(weights + i, weight);
        return weight;
      });
  return {candidates.values, weights, candidates.size, total};
}

// The least value whose weight is `weight` or more. It leaves out those whose weights would round to 0.
float value_of_weight(double weight, float peak, float temperature) {
  const double distance = temperature * std::log(std::max(weight, 1e-36));
  float value = peak + distance;
  if (double{value} - peak < distance) value = std::nextafter(value, INFINITY);
  return value < peak ? value : peak;
}

int draw(const float* logits, int width, float peak, const Settings& settings, int top_k, double u,
         const Scratch& scratch) {
  Candidates all{logits, nullptr, width, double(width)};
  if (top_k > 0 && top_k < width) all = largest(all, top_k, scratch);
  all = weigh(all, peak, settings.temperature, scratch.kept.weights);

  // No sum is needed past this share of the total. Columns too light to make up the rest together lie beyond it.
  const bool cuts = settings.top_p < 1 || settings.min_p > 0;
  const double share = cuts ? settings.top_p : u;
  const double too_light = 0.99 * (1 - share) * all.total / all.size;
  const float least = value_of_weight(std::max<double>(settings.min_p, too_light), peak, settings.temperature);
  const Candidates kept = keep(all, scratch.kept, all.total, [=](Floats values) { return values >= least; });

  // Top-p's sum has only to reach its goal, which is to pass the number just below.
  Place place = locate(kept, cuts ? std::nextafter(share * all.total, 0.0) : share * all.total, scratch.spare);
  if (cuts) {
    const Place drawn = locate(kept, u * place.running_sum, scratch.spare);
    if (drawn.is_before(place)) place = drawn;  // The two sums round differently, which must not cross the cut.
  }
  return find(logits, width, place.value, place.ties_before);
}

class SamplePhase final : public Phase {
 public:
  SamplePhase(Pool& pool, Rows rows, const Sampling& sampling) : pool_(pool), rows_(rows), s_(sampling) {}

  int plan() override {
    const size_t bytes = sizeof(float) * Scratch::kArrays * Scratch::pitch(s_.width);
    for (int row = 0; row < rows_.count(); ++row) {
      if (s_.settings[row].temperature == 0 && edits_of(row).is_empty()) continue;
      for (int thread = 0; thread < pool_.threads(); ++thread) pool_.own(thread).reserve(bytes);
      break;
    }
    return rows_.count();
  }

  void run(int row, int thread) noexcept override {
    const int column = s_.out[row] = choose(row, thread);
    uint32_t* counts = table_row(s_.counts, s_.count_rows, row, s_.width);
    if (column >= 0 && counts && !s_.recent) counts[column] += 2;
  }

 private:
  Edits edits_of(int64_t row) const {
    return {table_row(s_.counts, s_.count_rows, row, s_.width), table_row(s_.biases, s_.bias_rows, row, s_.width),
            table_row(s_.masks, s_.mask_rows, row, ceil_div(s_.width, 32))};
  }

  int choose(int64_t row, int thread) const {
    const int width = s_.width;
    const float* logits = s_.x + row * width;
    const Settings& settings = s_.settings[row];
    std::optional<float> peak = finite_peak(logits, width);
    if (!peak) return -1;
    Edits edits = edits_of(row);
    if (settings.temperature == 0 && edits.is_empty()) return find(logits, width, *peak);

    const Scratch scratch(pool_.own(thread).as<float>(), Scratch::pitch(width));
    if (edits.counts && s_.recent) {
      auto* spare = reinterpret_cast<uint32_t*>(scratch.spare.values);
      edits.counts = with_recent(edits.counts, width, s_.recent + row * s_.recent_width, s_.recent_width, spare);
    }
    if (!edits.is_empty()) {
      peak = edit(logits, width, edits, settings, scratch.edited);
      if (*peak == -INFINITY) return -1;
      logits = scratch.edited;
    }
    if (settings.temperature == 0) return find(logits, width, *peak);
    return draw(logits, width, *peak, settings, s_.top_k[row], uniform(s_.keys + 2 * row, s_.counters[row]), scratch);
  }

  Pool& pool_;
  Rows rows_;
  Sampling s_;
};

}  // namespace

TP_EXPORT int tp_add_sample(Program* program, Rows rows, const Sampling* sampling) {
  return guarded([&] { program->add<SamplePhase>(program->pool, rows, *sampling); });
}

}  // namespace tp
