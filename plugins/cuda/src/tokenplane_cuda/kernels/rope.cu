// Rope, KVWrite and RopeKVWrite, and the last of those after a norm of each query and key head. The grid is [rows,
// parts of a row].
//
// The heads of a row are numbered through its queries, keys and values. An item of a head is one rotated pair of
// columns, or one column past the pairs.
#include "cooperation.cuh"
#include "int8_cache.cuh"
#include "rotation.cuh"

struct Rotation {
  Matrix queries, rotated_queries, keys, values;  // Keys are rotated in place.
  Matrix cos, sin;
  int query_heads, head_size;
  int half;  // 0 for a plain KVWrite.
};

// One head of one row.
struct Head {
  const Rotation& r;
  const Pages& pages;
  int row, position;
  bool is_query, is_value;
  int start;       // Its first column.
  long long slot;  // Its row of the cache, or -1.

  DEVICE Head(const Rotation& r, const Pages& pages, Table table, const int* positions, int row, int head)
      : r(r), pages(pages), row(row), position(positions[row]) {
    is_query = head < r.query_heads;
    is_value = head >= r.query_heads + pages.kv_heads;
    head -= is_query ? 0 : r.query_heads + is_value * pages.kv_heads;
    start = head * r.head_size;
    slot = is_query ? -1 : cache_row(pages, table, positions, row, head);
  }

  DEVICE Matrix source() const { return is_query ? r.queries : is_value ? r.values : r.keys; }

  DEVICE bool has_int8_cache() const { return pages.keys.dtype == Matrix::kInt8; }

  // `prepare(value, column of the head)` gives what is rotated.
  template <typename Prepare>
  DEVICE void rotate_and_write(int item, Prepare prepare) const {
    const bool is_pair = item < r.half;
    const Matrix from = source();
    const auto read = [&](int column) { return prepare(from.get(row, start + column), column); };
    float low = is_pair ? read(item) : 0, high = read(item + r.half);
    if (is_pair && !is_value) rotate(low, high, r.cos.get(position, item), r.sin.get(position, item));

    const auto store = [&](const Matrix to, size_t to_row, int to_start) {
      if (is_pair) to.set(to_row, to_start + item, low);
      to.set(to_row, to_start + item + r.half, high);
    };
    if (is_query || (r.half > 0 && !is_value)) store(is_query ? r.rotated_queries : from, row, start);
    if (slot >= 0 && !has_int8_cache()) store(is_value ? pages.values : pages.keys, slot, 0);
  }

  // All the items, by a whole warp. An int8 cache is written last, since its scale needs the whole rotated head.
  template <typename Prepare>
  DEVICE void rotate_and_write_all(Prepare prepare) const {
#pragma unroll 1
    for (int item = lane_index(); item < r.head_size - r.half; item += 32) rotate_and_write(item, prepare);
    if (slot < 0 || !has_int8_cache()) return;
    __syncwarp();
    const Int8Layout layout = {u32(pages.kv_heads * pages.block_size), u32(pages.keys.pitch)};
    const Matrix from = source();
    store_int8_head(is_value ? pages.values.data : pages.keys.data, layout, slot / layout.rows, slot % layout.rows,
                    r.head_size, [&](int column) { return from.get(row, start + column); });
  }
};

// A thread takes one item. __grid_constant__ lets a matrix be picked from a parameter without a copy of it on the
// stack.
extern "C" __global__ void rope_and_write(const __grid_constant__ Rotation r, const int* positions,
                                          const __grid_constant__ Pages pages, Table table, Rows rows) {
  await_previous_kernel();
  const int row = blockIdx.x;
  const u32 item = blockIdx.y * blockDim.x + threadIdx.x, items_per_head = r.head_size - r.half;
  const int position = positions[row], head = item / items_per_head;
  if (row >= rows.live() || position < 0 || head >= r.query_heads + 2 * pages.kv_heads) return;
  Head(r, pages, table, positions, row, head).rotate_and_write(item % items_per_head, [](float x, int) { return x; });
}

// The same for an int8 cache. A warp takes one head.
extern "C" __global__ void rope_and_write_int8(const __grid_constant__ Rotation r, const int* positions,
                                               const __grid_constant__ Pages pages, Table table) {
  await_previous_kernel();
  const int row = blockIdx.x, number = blockIdx.y * (blockDim.x / 32) + warp_index();
  if (positions[row] < 0 || number >= r.query_heads + 2 * pages.kv_heads) return;
  Head(r, pages, table, positions, row, number).rotate_and_write_all([](float x, int) { return x; });
}

struct HeadNorm {
  Matrix weight;
  float eps;
};

struct HeadNorms {
  HeadNorm of_queries, of_keys;
};

// What a store to a matrix of that dtype would keep.
DEVICE float rounded_to(Matrix::Dtype dtype, float value) {
  if (dtype == Matrix::kBfloat16) return Bfloat16::widen(Bfloat16::pack(value, 0));
  return dtype == Matrix::kFloat16 ? Float16::widen(Float16::pack(value, 0)) : value;
}

// A warp takes one head, whose size is a multiple of 8 and at most 256. It sums and rounds as norm.cu does.
extern "C" __global__ void norm_rope_and_write(const __grid_constant__ Rotation r, const int* positions,
                                               const __grid_constant__ Pages pages, Table table,
                                               const __grid_constant__ HeadNorms norms) {
  await_previous_kernel();
  const int row = blockIdx.x, number = blockIdx.y * (blockDim.x / 32) + warp_index();
  if (positions[row] < 0 || number >= r.query_heads + 2 * pages.kv_heads) return;
  const Head head(r, pages, table, positions, row, number);
  const Matrix from = head.source();
  const HeadNorm norm = head.is_query ? norms.of_queries : norms.of_keys;

  const int first = 8 * lane_index();
  const Floats<8> values = first < r.head_size ? from.load<8>(row, head.start + first) : Floats<8>{};
  float squares = 0;
#pragma unroll
  for (int i = 0; i < 8; ++i) squares = fmaf(values[i], values[i], squares);
  const float factor = rsqrtf(reduce_lanes<32>(squares, Sum{}) / r.head_size + norm.eps);
  head.rotate_and_write_all([&](float x, int column) {
    return head.is_value ? x : rounded_to(from.dtype, x * factor * norm.weight.get(0, column));
  });
}
