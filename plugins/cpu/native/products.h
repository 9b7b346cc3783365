// Rows of activations times one or more matrices of the same format: a phase that packs, and one that multiplies.
//
// A matrix may be a stack of equal parts, such as experts or heads. Each part then has rows of its own.
#pragma once

#include <functional>

#include "matrix.h"

namespace tp {

struct Projection {
  Matrix weight;
  const float* bias;
  float* out;
};

// Where the results of the parts go in `Projection::out`.
enum class Placement {
  kStacked,     // [the rows of all the groups][a part's outputs]
  kSideBySide,  // [a group's rows][part][a part's outputs]
};

// The rows that one part multiplies.
struct RowGroup {
  int part;
  int first_row;  // The rows of the groups before it.
  int rows;
  bool repeats = false;  // Whether its inputs are those of the group before it.
  bool stored = false;   // Whether its inputs are only looked up, so that several tasks may ask for a row.

  // `Products::run` fills these in.
  int first_packed_row = 0, first_tile = 0, first_task = 0;
  int panels = 0;
  bool streams = false;                               // Whether a task reads several panels side by side.
  EvenSplit tiles{0, 1}, blocks{0, 1}, strips{0, 1};  // Of the rows, of the tiles and of the panels.
};

class Products {
 public:
  // Gives a group's row of inputs. It is called on any thread, and at most once for each row unless they are `stored`.
  using Inputs = std::function<const float*(const RowGroup& group, int row)>;

  // A run takes at most `most_rows` rows, in all its groups together.
  static std::unique_ptr<Products> make(Pool& pool, std::vector<Projection> projections, int parts, int most_rows,
                                        Placement placement = Placement::kStacked);

  virtual ~Products() = default;
  virtual void set_out(int projection, float* out) = 0;
  virtual void run(RowGroup* groups, int count, const Inputs& inputs) = 0;
};

}  // namespace tp
