// How the rows of a grouped product are shared among thread blocks.
//
// A pair is one row with one of its matrices: a chosen expert's, or a head's. If each row has n of them, pair p belongs
// to row p / n.
#pragma once

// Some pairs that use the same matrix. They are `count` neighbours in a list of pairs, from `first`.
struct alignas(16) Tile {
  int matrix, first, count;
};
