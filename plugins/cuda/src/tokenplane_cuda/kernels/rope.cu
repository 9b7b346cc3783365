// Rope, KVWrite and RopeKVWrite. The grid is [rows, parts of a row].
//
// The heads of a row are numbered through its queries, keys and values. In each head a thread takes one rotated pair of
// columns, or one column past the pairs.
#include "cooperation.cuh"
#include "rotation.cuh"

struct Rotation {
  Matrix queries, rotated_queries, keys, values;  // Keys are rotated in place.
  Matrix cos, sin;
  int query_heads, head_size;
  int half;  // 0 for a plain KVWrite.
};

// __grid_constant__ lets a matrix be picked from a parameter without a copy of it on the stack.
extern "C" __global__ void rope_and_write(const __grid_constant__ Rotation r, const int* positions,
                                          const __grid_constant__ Pages pages, Table table, Rows rows) {
  await_previous_kernel();
  const int row = blockIdx.x, position = positions[row];
  const u32 item = blockIdx.y * blockDim.x + threadIdx.x, items_per_head = r.head_size - r.half;
  int head = item / items_per_head;
  if (row >= rows.live() || position < 0 || head >= r.query_heads + 2 * pages.kv_heads) return;

  const bool is_query = head < r.query_heads, is_value = head >= r.query_heads + pages.kv_heads;
  head -= is_query ? 0 : r.query_heads + is_value * pages.kv_heads;
  const long long slot = is_query ? -1 : cache_row(pages, table, positions, row, head);

  const int index = item % items_per_head, start = head * r.head_size;
  const bool is_pair = index < r.half;
  const Matrix from = is_query ? r.queries : is_value ? r.values : r.keys;
  float low = is_pair ? from.get(row, start + index) : 0, high = from.get(row, start + index + r.half);
  if (is_pair && !is_value) rotate(low, high, r.cos.get(position, index), r.sin.get(position, index));

  const auto store = [&](const Matrix to, size_t to_row, int to_start) {
    if (is_pair) to.set(to_row, to_start + index, low);
    to.set(to_row, to_start + index + r.half, high);
  };
  if (is_query || (is_pair && !is_value)) store(is_query ? r.rotated_queries : from, row, start);
  if (slot >= 0) store(is_value ? pages.values : pages.keys, slot, 0);
}
