// Projections of whole rows, and of each head by a matrix of its own.
#include <optional>

#include "direct_products.h"

namespace tp {
namespace {

class Linear final : public Operation {
 public:
  Linear(Pool& pool, Rows rows, const float* x, const std::vector<Projection>& projections)
      : rows_(rows),
        x_(x),
        width_(projections[0].weight.inputs),
        products_(Products::make(pool, projections, 1, rows.capacity)) {
    if (DirectProducts::suits(projections)) direct_.emplace(rows, x, projections, pool.threads());
  }

  void execute(Pool& pool) override {
    if (direct_ && rows_.count() >= DirectProducts::kLeastRows) return pool.run(*direct_);
    RowGroup all{0, 0, rows_.count()};
    all.stored = true;
    products_->run(&all, 1, [this](const RowGroup&, int row) { return x_ + row * width_; });
  }

 private:
  Rows rows_;
  const float* x_;
  int64_t width_;
  std::unique_ptr<Products> products_;
  std::optional<DirectProducts> direct_;
};

// Takes as many heads at once as have kPackedRows rows between them, which bounds the memory for packing.
class HeadLinear final : public Operation {
 public:
  HeadLinear(Pool& pool, Rows rows, const float* x, const Projection& projection, int heads)
      : rows_(rows), x_(x), heads_(heads), head_size_(projection.weight.inputs) {
    most_rows_ = std::clamp<int64_t>(kPackedRows, rows.capacity, int64_t{rows.capacity} * heads);
    products_ = Products::make(pool, {projection}, heads, most_rows_, Placement::kSideBySide);
  }

  void execute(Pool&) override {
    const int rows = rows_.count();
    for (int head = 0; rows > 0 && head < heads_;) {
      groups_.clear();
      for (int taken = 0; head < heads_ && taken + rows <= most_rows_; taken += rows) {
        groups_.push_back({head++, taken, rows});
      }
      products_->run(groups_.data(), groups_.size(),
                     [this](const RowGroup& group, int row) { return x_ + (row * heads_ + group.part) * head_size_; });
    }
  }

 private:
  static constexpr int kPackedRows = 1024;

  Rows rows_;
  const float* x_;
  int64_t heads_, head_size_;
  int most_rows_;
  std::unique_ptr<Products> products_;
  std::vector<RowGroup> groups_;
};

}  // namespace

TP_EXPORT int tp_add_linear(Program* program, Rows rows, const float* x, const Projection* projections, int count) {
  return guarded([&] { program->add<Linear>(program->pool, rows, x, std::vector(projections, projections + count)); });
}

TP_EXPORT int tp_add_head_linear(Program* program, Rows rows, const float* x, const Projection* projection, int heads) {
  return guarded([&] { program->add<HeadLinear>(program->pool, rows, x, *projection, heads); });
}

}  // namespace tp
