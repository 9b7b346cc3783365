// A mixture of experts. The rows are routed and sorted by expert, so each chosen expert's weights are read once.
//
// The experts then run in waves of a few hundred rows, whose intermediate results stay in the caches. A decode step is
// one wave. A row adds up its experts in the order of their numbers, so its bits do not depend on the other rows.
#include "elementwise.h"
#include "products.h"
#include "routing.h"

namespace tp {

struct Mixture {
  Routing routing;
  Projection gate, up, down;  // They have no `out`. With no gate, its weight has no data.
  Function function;
  int32_t first_expert;
  float limit, alpha;  // Of the clamped gate, or 0.
};

namespace {

constexpr int kWaveRowsPerThread = 128;
constexpr int kMinWaveRows = 256, kMaxWaveRows = 2048;
constexpr int kLogitsPerTask = 128;
constexpr int kElementsPerTask = 8192, kColumnsPerTask = 256;

// One row's use of one expert.
struct Visit {
  int32_t row;
  float weight;
};

Floats clamped_gate(Floats gate, Floats up, float limit, float alpha) {
  gate = gate > limit ? splat(limit) : gate;
  up = up > limit ? splat(limit) : up < -limit ? splat(-limit) : up;
  return gate * activate<Function::kSigmoid>(alpha * gate) * (up + 1.0f);
}

class Experts final : public Operation {
 public:
  Experts(Pool& pool, Rows rows, const Mixture& mixture, const float* x, float* out)
      : pool_(pool),
        rows_(rows),
        mixture_(mixture),
        x_(x),
        out_(out),
        width_(mixture.up.weight.inputs),
        inner_(mixture.down.weight.inputs),
        held_(mixture.down.weight.outputs / width_),
        most_visits_(int64_t{rows.capacity} * mixture.routing.top_k) {
    wave_rows_ = std::clamp(kWaveRowsPerThread * pool.threads(), kMinWaveRows, kMaxWaveRows);
    wave_rows_ = std::min<int64_t>(wave_rows_, most_visits_);
    const auto products = [&](std::vector<Projection> projections) {
      return Products::make(pool, std::move(projections), held_, wave_rows_);
    };
    if (gated() && mixture.gate.weight.has_format_of(mixture.up.weight)) {
      up_ = products({mixture.up, mixture.gate});
    } else {
      up_ = products({mixture.up});
      if (gated()) separate_gate_ = products({mixture.gate});
    }
    down_ = products({mixture.down});
    pool.intermediate().reserve(wave_rows_ * (2 * inner_ + width_) * sizeof(float) +
                                most_visits_ * (sizeof(Choice) + sizeof(Visit)) + (held_ + 1) * sizeof(int32_t));
    for (int thread = 0; thread < pool.threads(); ++thread) pool.own(thread).reserve(mixture.routing.scratch_bytes());
  }

  void execute(Pool&) override {
    find_workspace();
    route();
    sort_by_expert();
    wave_.clear();
    wave_start_ = 0;
    for (int expert = 0; expert < held_; ++expert) {
      const EvenSplit runs(starts_[expert + 1] - starts_[expert], wave_rows_);
      for (int run = 0; run < runs.runs(); ++run) {
        if (wave_size() + runs.length(run) > wave_rows_) run_wave();
        // In a step of one row, every expert has the same input.
        wave_.push_back({expert, wave_size(), runs.length(run), rows_.count() == 1 && !wave_.empty()});
      }
    }
    if (!wave_.empty()) run_wave();
  }

 private:
  bool gated() const { return mixture_.gate.weight.data != nullptr; }
  int wave_size() const { return wave_.empty() ? 0 : wave_.back().first_row + wave_.back().rows; }

  // The workspace may have moved since the last step. The floats come first, which aligns them best.
  void find_workspace() {
    ups_ = pool_.intermediate().as<float>();
    gates_ = ups_ + wave_rows_ * inner_;
    results_ = gates_ + wave_rows_ * inner_;
    choices_ = reinterpret_cast<Choice*>(results_ + wave_rows_ * width_);
    visits_ = reinterpret_cast<Visit*>(choices_ + most_visits_);
    starts_ = reinterpret_cast<int32_t*>(visits_ + most_visits_);
    up_->set_out(0, ups_);
    if (separate_gate_) {
      separate_gate_->set_out(0, gates_);
    } else if (gated()) {
      up_->set_out(1, gates_);
    }
    down_->set_out(0, results_);
  }

  // Chooses each row's experts, and clears its output.
  void route() {
    const EvenSplit rows(rows_.count(), ceil_div(kLogitsPerTask, mixture_.routing.experts));
    pool_.for_each(rows.runs(), [this, rows](int task, int thread) {
      for (int64_t row = rows.start(task); row < rows.start(task + 1); ++row) {
        mixture_.routing.choose(row, choices_ + row * mixture_.routing.top_k, pool_.own(thread).as<void>());
        std::fill_n(out_ + row * width_, width_, 0.0f);
      }
    });
  }

  // A counting sort. Afterwards the visits of held expert e are those from starts_[e] to starts_[e + 1].
  void sort_by_expert() {
    const int top_k = mixture_.routing.top_k, count = rows_.count() * top_k;
    const auto for_each_held = [&](auto action) {
      for (int i = count - 1; i >= 0; --i) {
        const int expert = choices_[i].expert - mixture_.first_expert;
        if (expert >= 0 && expert < held_) action(expert, i);
      }
    };
    std::fill_n(starts_, held_ + 1, 0);
    for_each_held([&](int expert, int) { ++starts_[expert]; });
    for (int expert = 0; expert < held_; ++expert) starts_[expert + 1] += starts_[expert];
    for_each_held([&](int expert, int i) { visits_[--starts_[expert]] = {i / top_k, choices_[i].weight}; });
  }

  void run_wave() {
    const auto input = [this](const RowGroup& group, int row) {
      return x_ + visits_[wave_start_ + group.first_row + row].row * width_;
    };
    up_->run(wave_.data(), wave_.size(), input);
    if (separate_gate_) separate_gate_->run(wave_.data(), wave_.size(), input);
    for (RowGroup& group : wave_) group.repeats = false;
    down_->run(wave_.data(), wave_.size(),
               [this](const RowGroup& group, int row) { return hidden(group.first_row + row); });
    add_results();
    wave_start_ += wave_size();
    wave_.clear();
  }

  // Applies the activation to one row of the wave, in place.
  const float* hidden(int row) const {
    float* up = ups_ + row * inner_;
    const float* gate = gated() ? gates_ + row * inner_ : up;
    const auto apply = [&](auto combine) { map(gate, up, up, inner_, combine); };
    if (mixture_.limit > 0) {
      apply([limit = mixture_.limit, alpha = mixture_.alpha](Floats g, Floats u) {
        return clamped_gate(g, u, limit, alpha);
      });
    } else {
      with_activation(mixture_.function, gated(), apply);
    }
    return up;
  }

  // A task takes some columns of every visit of some rows, so no two threads add to one element. Each task looks
  // through all the visits, so the rows are only split as far as the threads need.
  void add_results() {
    const int visits = wave_size();
    const int columns = kColumnsPerTask * ceil_div(kElementsPerTask, kColumnsPerTask * visits);
    const int column_runs = ceil_div<int>(width_, columns);
    const int parts = std::min(ceil_div(2 * pool_.threads(), column_runs), visits * columns / kElementsPerTask);
    const EvenSplit rows(rows_.count(), ceil_div(rows_.count(), parts));
    pool_.for_each(rows.runs() * column_runs, [this, visits, columns, column_runs, rows](int task) {
      const int first = task % column_runs * columns, count = std::min<int>(columns, width_ - first);
      const int first_row = rows.start(task / column_runs), end_row = rows.start(task / column_runs + 1);
      for (int i = 0; i < visits; ++i) {
        const Visit& visit = visits_[wave_start_ + i];
        if (visit.row < first_row || visit.row >= end_row) continue;
        float* out = out_ + visit.row * width_ + first;
        map(results_ + i * width_ + first, out, out, count,
            [weight = splat(visit.weight)](Floats result, Floats sum) { return fma(result, weight, sum); });
      }
    });
  }

  Pool& pool_;
  Rows rows_;
  Mixture mixture_;
  const float* x_;
  float* out_;
  int64_t width_, inner_;
  int held_;
  int64_t most_visits_;
  int wave_rows_;
  std::unique_ptr<Products> up_, down_;
  std::unique_ptr<Products> separate_gate_;  // Only if its format differs from up's. Otherwise `up_` includes it.

  // In the workspace.
  float *ups_, *gates_, *results_;  // [wave row][inner or width]
  Choice* choices_;                 // [row][top_k]
  Visit* visits_;
  int32_t* starts_;

  std::vector<RowGroup> wave_;
  int wave_start_;  // The first visit of the wave.
};

}  // namespace

TP_EXPORT int tp_add_experts(Program* program, Rows rows, const Mixture* mixture, const float* x, float* out) {
  return guarded([&] { program->add<Experts>(program->pool, rows, *mixture, x, out); });
}

}  // namespace tp
