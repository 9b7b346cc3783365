// Many rows times float32 matrices, in one phase that reads the rows where they lie. It has the bits of `Products`.
//
// In a model as narrow as a small encoder, packing the rows and waiting for the last task are a large part of the time.
#pragma once

#include "products.h"

namespace tp {

class DirectProducts final : public Phase {
 public:
  static constexpr int kLeastRows = 24;

  // Whether it can multiply by these matrices, which take the same inputs, and is the faster way.
  static bool suits(const std::vector<Projection>& projections);

  DirectProducts(Rows rows, const float* x, const std::vector<Projection>& projections, int threads);

  int plan() override;
  void run(int task, int thread) noexcept override;

  // One panel, and where its results go.
  struct Place {
    const float *weights, *bias;
    float* out;
    int64_t out_stride;
  };

 private:
  Rows rows_;
  const float* x_;
  int inputs_, threads_;
  std::vector<Place> places_;
  EvenSplit tiles_{0, 1}, blocks_{0, 1}, strips_{0, 1};  // Of the rows, of the tiles and of the panels.
  int shares_ = 0;                                       // The tasks that share one strip of one block.
};

}  // namespace tp
