// Edits each row of logits, and draws a column from it. Core's `Sample` is the specification.
#include <cfloat>
#include <cmath>
#include <functional>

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

  // Those of the columns from `first` on, which is a multiple of 32.
  Edits from(int first) const {
    return {counts ? counts + first : nullptr, biases ? biases + first : nullptr, mask ? mask + first / 32 : nullptr};
  }
};

// The memory for one row.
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

// `counts`, which are of `width` columns from `first`, or else a copy in `spare` that holds the recent columns too.
const uint32_t* with_recent(const uint32_t* counts, int first, int width, const int32_t* recent, int size,
                            uint32_t* spare) {
  if (std::all_of(recent, recent + size, [](int32_t column) { return column < 0; })) return counts;
  std::memcpy(spare, counts, sizeof(uint32_t) * width);
  for (int i = 0; i < size; ++i) {
    if (recent[i] >= first && recent[i] < first + width) spare[recent[i] - first] += 2;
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

// Writes the k largest values into `to`: those above the last in their order, and then its equals. It may write a
// vector past them, but not past the number of candidates rounded up to a vector.
Candidates largest(const Candidates& all, int k, float* to, CandidateStore spare) {
  const float last = locate(all, k - 1, spare).value;
  const Candidates above = keep(all, {to, nullptr}, 0, [=](Floats values) { return values > last; });
  std::fill(to + above.size, to + k, last);
  return {to, nullptr, k, double(k)};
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

// What is known of one chunk of a row.
struct Chunk {
  bool is_finite;  // Before the edits.
  float peak;      // After them.
  double total;    // Of its weights.
  int kept;        // Its candidates, which start at its first column in the scratch.
};

// The choice of one row's column. It goes in stages, each of which needs the one before to have ended for every
// chunk. Threads may share the chunks of a stage.
class RowChoice {
 public:
  enum Stage { kEdit, kWeigh, kNarrow, kStages };

  RowChoice(const Sampling& s, int64_t row, Chunk* chunks)
      : s_(s),
        row_(row),
        settings_(s.settings[row]),
        edits_{table_row(s.counts, s.count_rows, row, s.width), table_row(s.biases, s.bias_rows, row, s.width),
               table_row(s.masks, s.mask_rows, row, ceil_div(s.width, 32))},
        chunks_(chunks),
        chunk_count_(ceil_div(s.width, kChunkColumns)) {}

  bool draws() const { return settings_.temperature != 0; }
  bool needs_scratch() const { return draws() || !edits_.is_empty(); }
  void set_scratch(float* memory) { memory_ = memory; }

  void run(int stage, int chunk) const {
    if (stage == kEdit) return edit_chunk(chunk);
    if (!draws()) return;
    const std::optional<float> peak = row_peak();
    if (!peak) return;
    if (has_top_k()) {
      if (stage == kNarrow) keep_largest(chunk);
    } else if (stage == kWeigh) {
      chunks_[chunk].total = weigh(columns(chunk), *peak, settings_.temperature, kept(chunk).weights).total;
    } else {
      Candidates weighed = columns(chunk);
      weighed.weights = kept(chunk).weights;
      chunks_[chunk].kept = keep_heavy(weighed, kept(chunk), *peak, row_total(), s_.width).size;
    }
  }

  // Follows the last stage. Stores the column, and counts it.
  void finish() const {
    const int column = s_.out[row_] = choose();
    uint32_t* counts = table_row(s_.counts, s_.count_rows, row_, s_.width);
    if (column >= 0 && counts && !s_.recent) counts[column] += 2;
  }

 private:
  Scratch scratch() const { return {memory_, Scratch::pitch(s_.width)}; }
  const float* logits() const { return edits_.is_empty() ? s_.x + row_ * s_.width : scratch().edited; }
  bool has_top_k() const { return s_.top_k[row_] > 0 && s_.top_k[row_] < s_.width; }
  bool cuts() const { return settings_.top_p < 1 || settings_.min_p > 0; }
  double fraction() const { return uniform(s_.keys + 2 * row_, s_.counters[row_]); }
  // No sum is needed past this share of the total.
  double share() const { return cuts() ? settings_.top_p : fraction(); }

  int chunk_width(int chunk) const { return std::min(kChunkColumns, s_.width - chunk * kChunkColumns); }

  Candidates columns(int chunk) const {
    return {logits() + chunk * kChunkColumns, nullptr, chunk_width(chunk), double(chunk_width(chunk))};
  }

  static CandidateStore part(CandidateStore store, int chunk) {
    return {store.values + chunk * kChunkColumns, store.weights + chunk * kChunkColumns};
  }
  CandidateStore kept(int chunk) const { return part(scratch().kept, chunk); }
  CandidateStore spare(int chunk) const { return part(scratch().spare, chunk); }

  // There is none if a logit is not finite, or if the mask allows no column.
  std::optional<float> row_peak() const {
    float peak = -INFINITY;
    for (int chunk = 0; chunk < chunk_count_; ++chunk) {
      if (!chunks_[chunk].is_finite) return std::nullopt;
      peak = std::max(peak, chunks_[chunk].peak);
    }
    if (peak == -INFINITY) return std::nullopt;
    return peak;
  }

  double row_total() const {
    double total = 0;
    for (int chunk = 0; chunk < chunk_count_; ++chunk) total += chunks_[chunk].total;
    return total;
  }

  void edit_chunk(int chunk) const {
    const int first = chunk * kChunkColumns, width = chunk_width(chunk);
    const float* x = s_.x + row_ * s_.width + first;
    const std::optional<float> peak = finite_peak(x, width);
    chunks_[chunk] = {peak.has_value(), peak.value_or(0), 0, 0};
    if (!peak || edits_.is_empty()) return;
    Edits edits = edits_.from(first);
    if (edits.counts && s_.recent) {
      auto* copy = reinterpret_cast<uint32_t*>(spare(chunk).values);
      edits.counts = with_recent(edits.counts, first, width, s_.recent + row_ * s_.recent_width, s_.recent_width, copy);
    }
    chunks_[chunk].peak = edit(x, width, edits, settings_, scratch().edited + first);
  }

  // The row's k largest values are among its chunks' k largest.
  void keep_largest(int chunk) const {
    const int k = std::min(s_.top_k[row_], chunk_width(chunk));
    chunks_[chunk].kept = largest(columns(chunk), k, kept(chunk).values, spare(chunk)).size;
  }

  // Of `count` candidates that weigh `total`, those too light to make up the rest together lie beyond `share()`.
  Candidates keep_heavy(Candidates from, CandidateStore to, float peak, double total, int count) const {
    const double too_light = 0.99 * (1 - share()) * total / count;
    const float least = value_of_weight(std::max<double>(settings_.min_p, too_light), peak, settings_.temperature);
    return keep(from, to, total, [=](Floats values) { return values >= least; });
  }

  // Moves what the chunks have kept in one of the scratch's arrays together, and returns its size.
  int gather(float* array) const {
    int size = 0;
    for (int chunk = 0; chunk < chunk_count_; size += chunks_[chunk++].kept) {
      std::memmove(array + size, array + chunk * kChunkColumns, sizeof(float) * chunks_[chunk].kept);
    }
    return size;
  }

  Candidates gather_candidates(float peak) const {
    const CandidateStore store = scratch().kept;
    const int size = gather(store.values);
    if (!has_top_k()) return {store.values, store.weights, gather(store.weights), row_total()};
    Candidates top =
        largest({store.values, nullptr, size, double(size)}, s_.top_k[row_], store.values, scratch().spare);
    top = weigh(top, peak, settings_.temperature, store.weights);
    return keep_heavy(top, store, peak, top.total, top.size);
  }

  Place draw(const Candidates& kept) const {
    const CandidateStore spare = scratch().spare;
    if (!cuts()) return locate(kept, share() * kept.total, spare);
    // Top-p's sum has only to reach its goal, which is to pass the number just below.
    const Place cut = locate(kept, std::nextafter(share() * kept.total, 0.0), spare);
    const Place drawn = locate(kept, fraction() * cut.running_sum, spare);
    return drawn.is_before(cut) ? drawn : cut;  // The two sums round differently, which must not cross the cut.
  }

  int choose() const {
    const std::optional<float> peak = row_peak();
    if (!peak) return -1;
    const Place place = draws() ? draw(gather_candidates(*peak)) : Place{*peak, 0, 0};
    int first = 0;
    while (chunks_[first / kChunkColumns].peak < place.value) first += kChunkColumns;
    return first + find(logits() + first, s_.width - first, place.value, place.ties_before);
  }

  const Sampling& s_;
  int64_t row_;
  Settings settings_;
  Edits edits_;
  Chunk* chunks_;
  int chunk_count_;
  float* memory_ = nullptr;
};

class Sample final : public Operation {
 public:
  Sample(Rows rows, const Sampling& sampling) : rows_(rows), s_(sampling), chunks_(ceil_div(s_.width, kChunkColumns)) {}

  void execute(Pool& pool) override {
    const int rows = rows_.count();
    pool.shared().reserve(sizeof(Chunk) * rows * chunks_);
    choices_.clear();
    for (int64_t row = 0; row < rows; ++row) choices_.emplace_back(s_, row, pool.shared().as<Chunk>() + row * chunks_);
    if (chunks_ > 1 && 2 * rows <= pool.threads()) return share_chunks(pool);
    share_rows(pool);
  }

 private:
  size_t scratch_bytes() const { return sizeof(float) * Scratch::kArrays * Scratch::pitch(s_.width); }

  // One thread takes a row through all its stages.
  void share_rows(Pool& pool) {
    if (std::any_of(choices_.begin(), choices_.end(), std::mem_fn(&RowChoice::needs_scratch))) {
      for (int thread = 0; thread < pool.threads(); ++thread) pool.own(thread).reserve(scratch_bytes());
    }
    pool.for_each(choices_.size(), [this, &pool](int row, int thread) {
      RowChoice& choice = choices_[row];
      choice.set_scratch(pool.own(thread).as<float>());
      for (int stage = 0; stage < RowChoice::kStages; ++stage) {
        for (int chunk = 0; chunk < chunks_; ++chunk) choice.run(stage, chunk);
      }
      choice.finish();
    });
  }

  // Each stage is a phase. The rows are fewer than the threads, so each borrows one thread's workspace.
  void share_chunks(Pool& pool) {
    const int rows = choices_.size();
    for (int row = 0; row < rows; ++row) {
      if (choices_[row].needs_scratch()) pool.own(row).reserve(scratch_bytes());
      choices_[row].set_scratch(pool.own(row).as<float>());
    }
    const bool draws = std::any_of(choices_.begin(), choices_.end(), std::mem_fn(&RowChoice::draws));
    for (int stage = 0; stage < (draws ? RowChoice::kStages : RowChoice::kWeigh); ++stage) {
      pool.for_each(rows * chunks_, [this, stage](int task) { choices_[task / chunks_].run(stage, task % chunks_); });
    }
    pool.for_each(rows, [this](int row) { choices_[row].finish(); });
  }

  Rows rows_;
  Sampling s_;
  int chunks_;  // Of a row.
  std::vector<RowChoice> choices_;
};

}  // namespace

TP_EXPORT int tp_add_sample(Program* program, Rows rows, const Sampling* sampling) {
  return guarded([&] { program->add<Sample>(rows, *sampling); });
}

}  // namespace tp
