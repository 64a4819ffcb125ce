// Two kernels for the compiled update: a batched float32 matrix product, and a copy of indexed rows ("windows").
// product.py says why they are faster than a library's. Throughout, c = a x b, where a is rows by depth, and b is
// depth by columns. A panel is a block of b that has been copied into contiguous memory.
#include <torch/csrc/inductor/aoti_torch/c/shim.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cstring>
#include <map>
#include <memory>
#include <vector>
#if defined(__AVX__)
#include <immintrin.h>
#endif

namespace {

// A tile of ROWS by VECTORS sums, and one row of the right-hand matrix, fill the vector registers.
#if defined(__AVX512F__)
constexpr int LANES = 16, VECTORS = 4;
#elif defined(__AVX__)
constexpr int LANES = 8, VECTORS = 2;
#elif defined(__aarch64__)
constexpr int LANES = 4, VECTORS = 4;
#else
constexpr int LANES = 4, VECTORS = 2;
#endif
constexpr int ROWS = 6;
constexpr int64_t COLUMNS = LANES * VECTORS, DEPTH = 400;  // a panel of this size stays in the cache

typedef float Vector __attribute__((vector_size(4 * LANES), aligned(4)));

struct Matrix {
  float* data;
  int64_t row_stride, column_stride;

  float& operator()(int64_t row, int64_t column) const { return data[row * row_stride + column * column_stride]; }
  Matrix from(int64_t row, int64_t column) const { return {&(*this)(row, column), row_stride, column_stride}; }
  Matrix transposed() const { return {data, column_stride, row_stride}; }
};

// Transpose a four by four block, in a form that compilers turn into shuffles.
inline void transpose(const float* from, int64_t stride, float* to, int64_t pitch) {
  typedef float Four __attribute__((vector_size(16), aligned(4)));
  auto column = [&](int j) { return *reinterpret_cast<const Four*>(from + j * stride); };
  auto low = [](Four x, Four y) { return Four{x[0], y[0], x[1], y[1]}; };
  auto high = [](Four x, Four y) { return Four{x[2], y[2], x[3], y[3]}; };
  Four p = low(column(0), column(2)), q = low(column(1), column(3));
  Four r = high(column(0), column(2)), s = high(column(1), column(3));
  const Four rows[] = {low(p, q), high(p, q), low(r, s), high(r, s)};
  for (int d = 0; d < 4; d++) std::memcpy(to + d * pitch, &rows[d], sizeof(Four));
}

// Copy a block of b into a panel whose rows are `pitch` floats apart, and pad the rows with zeros.
__attribute__((noinline)) void pack(Matrix b, int64_t depth, int64_t columns, float* panel, int64_t pitch) {
  if (columns < pitch) std::memset(panel, 0, depth * pitch * sizeof(float));
  if (b.column_stride == 1) {
    for (int64_t d = 0; d < depth; d++) {  // a call of memcpy would cost more than copying such a short row
      int64_t j = 0;
      for (; j + LANES <= columns; j += LANES)
        *reinterpret_cast<Vector*>(panel + d * pitch + j) = *reinterpret_cast<const Vector*>(&b(d, j));
      for (; j < columns; j++) panel[d * pitch + j] = b(d, j);
    }
    return;
  }
  for (int64_t j = 0; j < columns; j += 4)
    for (int64_t d = 0; d < depth; d += 4) {
      float* corner = panel + d * pitch + j;
      if (b.row_stride == 1 && j + 4 <= columns && d + 4 <= depth)
        transpose(&b(d, j), b.column_stride, corner, pitch);
      else
        for (int64_t down = 0; down < std::min<int64_t>(4, depth - d); down++)
          for (int64_t across = 0; across < std::min<int64_t>(4, columns - j); across++)
            corner[down * pitch + across] = b(d + down, j + across);
    }
}

__attribute__((noinline)) Vector load_partial(const float* from, int64_t count) {
  Vector values = {};
  for (int64_t j = 0; j < count; j++) values[j] = from[j];
  return values;
}

__attribute__((noinline)) void store_partial(Vector values, float* to, int64_t count) {
  for (int64_t j = 0; j < count; j++) to[j] = values[j];
}

// Compute c = a x panel or, with `add`, c += a x panel. WIDTH is the number of vectors that hold `columns` floats.
template <int WIDTH>
void multiply_panel(Matrix a, const float* panel, Matrix c, int64_t rows, int64_t depth, int64_t columns, bool add) {
  if constexpr (WIDTH > 1)
    if (columns <= (WIDTH - 1) * LANES) return multiply_panel<WIDTH - 1>(a, panel, c, rows, depth, columns, add);
  int64_t last = columns - (WIDTH - 1) * LANES;
  auto whole = [&](int v) { return v + 1 < WIDTH || last == LANES; };
  for (int64_t top = 0; top < rows; top += ROWS) {
    Vector sums[ROWS][WIDTH];
    const float* left[ROWS];
#pragma GCC unroll 8
    for (int i = 0; i < ROWS; i++) {
      int64_t row = std::min(top + i, rows - 1);  // past the end, repeat the last row
      left[i] = &a(row, 0);
#pragma GCC unroll 8
      for (int v = 0; v < WIDTH; v++) {
        const float* from = &c(row, v * LANES);
        sums[i][v] = !add ? Vector{} : whole(v) ? *reinterpret_cast<const Vector*>(from) : load_partial(from, last);
      }
    }
#pragma GCC unroll 4
    for (int64_t d = 0; d < depth; d++) {
      const Vector* right = reinterpret_cast<const Vector*>(panel + d * COLUMNS);
#pragma GCC unroll 8
      for (int i = 0; i < ROWS; i++)
#pragma GCC unroll 8
        for (int v = 0; v < WIDTH; v++) sums[i][v] += left[i][d * a.column_stride] * right[v];
    }
#pragma GCC unroll 8
    for (int i = 0; i < ROWS; i++)
#pragma GCC unroll 8
      for (int v = 0; v < WIDTH; v++) {
        if (top + i >= rows) continue;
        float* out = &c(top + i, v * LANES);
        if (whole(v))
          *reinterpret_cast<Vector*>(out) = sums[i][v];
        else
          store_partial(sums[i][v], out, last);
      }
  }
}

// The dense kernel.
void multiply(Matrix a, Matrix b, Matrix c, int64_t rows, int64_t depth, int64_t columns) {
  alignas(64) float panel[DEPTH * COLUMNS];
  for (int64_t d = 0; d < depth; d += DEPTH)
    for (int64_t j = 0; j < columns; j += COLUMNS) {
      int64_t deep = std::min(DEPTH, depth - d), wide = std::min(COLUMNS, columns - j);
      pack(b.from(d, j), deep, wide, panel, COLUMNS);
      multiply_panel<VECTORS>(a.from(0, d), panel, c.from(0, j), rows, deep, wide, d > 0);
    }
}

// After a ReLU, half or more of the left-hand matrix is zero. The sparse kernels below skip those entries.
constexpr int SPARSE_DEPTH = 64;  // a panel of this depth fits the first-level cache
constexpr int LINE = 16;  // floats in a line of the cache

inline uint64_t nonzero_lanes(const float* from) {
  Vector values = *reinterpret_cast<const Vector*>(from);
#if defined(__AVX512F__)
  return _mm512_cmp_ps_mask(values, Vector{}, _CMP_NEQ_UQ);
#elif defined(__AVX__)
  return _mm256_movemask_ps(_mm256_cmp_ps(values, Vector{}, _CMP_NEQ_UQ));
#else
  return (values[0] != 0) | (values[1] != 0) << 1 | (values[2] != 0) << 2 | (values[3] != 0) << 3;
#endif
}

// Fill in a mask for each row of a. Bit d of the mask is set if the row's entry d is not zero.
void find_nonzero(Matrix a, int64_t rows, int64_t depth, uint64_t* masks) {
  int64_t i = 0;
  if (a.row_stride == 1) {
    typedef uint32_t Bits __attribute__((vector_size(4 * LANES)));
    for (; i + LANES <= rows; i += LANES) {
      Bits halves[2] = {};
      for (int64_t d = 0; d < depth; d++)
        halves[d / 32] |= Bits(*reinterpret_cast<const Vector*>(&a(i, d)) != 0) & 1u << d % 32;
      for (int lane = 0; lane < LANES; lane++) masks[i + lane] = uint64_t(halves[1][lane]) << 32 | halves[0][lane];
    }
  }
  for (; i < rows; i++) {
    uint64_t mask = 0;
    int64_t d = 0;
    for (; a.column_stride == 1 && d + LANES <= depth; d += LANES) mask |= nonzero_lanes(&a(i, d)) << d;
    for (; d < depth; d++) mask |= uint64_t(a(i, d) != 0) << d;
    masks[i] = mask;
  }
}

// Multiply HEIGHT rows of a at a time with a panel, and skip the entries that are zero in all of those rows.
template <int HEIGHT, int WIDTH>
void multiply_sparse_panel(Matrix a, const uint64_t* masks, const float* panel, Matrix c, int64_t rows, int width, bool add) {
  if constexpr (WIDTH > 1)
    if (width < WIDTH) return multiply_sparse_panel<HEIGHT, WIDTH - 1>(a, masks, panel, c, rows, width, add);
  for (int64_t top = 0; top < rows; top += HEIGHT) {
    Vector sums[HEIGHT][WIDTH], *out[HEIGHT];
    const float* left[HEIGHT];
    uint64_t mask = 0;
#pragma GCC unroll 8
    for (int i = 0; i < HEIGHT; i++) {
      int64_t row = std::min(top + i, rows - 1);
      int64_t soon = std::min(row + 2 * HEIGHT, rows - 1);  // rows lie too far apart for the CPU's own prefetching
      left[i] = &a(row, 0), out[i] = reinterpret_cast<Vector*>(&c(row, 0)), mask |= masks[row];
#pragma GCC unroll 16
      for (int j = 0; j < WIDTH * LANES; j += LINE) __builtin_prefetch(&c(soon, j));
#pragma GCC unroll 16
      for (int d = 0; d < SPARSE_DEPTH; d += LINE) __builtin_prefetch(&a(soon, d));
#pragma GCC unroll 16
      for (int v = 0; v < WIDTH; v++) sums[i][v] = add ? out[i][v] : Vector{};
    }
    for (; mask; mask &= mask - 1) {
      int64_t d = __builtin_ctzll(mask);
      const Vector* right = reinterpret_cast<const Vector*>(panel) + d * WIDTH;
#pragma GCC unroll 8
      for (int i = 0; i < HEIGHT; i++)
#pragma GCC unroll 16
        for (int v = 0; v < WIDTH; v++) sums[i][v] += left[i][d * a.column_stride] * right[v];
    }
#pragma GCC unroll 8
    for (int i = 0; i < HEIGHT; i++)
#pragma GCC unroll 16
      for (int v = 0; v < WIDTH; v++) out[i][v] = sums[i][v];
  }
}

// The sparse kernel. `columns` must be a multiple of LANES.
template <int HEIGHT, int WIDTH>
void multiply_sparse(Matrix a, Matrix b, Matrix c, int64_t rows, int64_t depth, int64_t columns) {
  alignas(64) float panel[SPARSE_DEPTH * WIDTH * LANES];
  std::vector<uint64_t> masks(rows);
  int64_t vectors = columns / LANES, panels = (vectors + WIDTH - 1) / WIDTH;
  for (int64_t d = 0; d < depth; d += SPARSE_DEPTH) {
    int64_t deep = std::min<int64_t>(SPARSE_DEPTH, depth - d);
    find_nonzero(a.from(0, d), rows, deep, masks.data());
    for (int64_t index = 0; index < panels; index++) {
      int64_t j = vectors * index / panels * LANES, wide = vectors * (index + 1) / panels * LANES - j;
      pack(b.from(d, j), deep, wide, panel, wide);
      multiply_sparse_panel<HEIGHT, WIDTH>(a.from(0, d), masks.data(), panel, c.from(0, j), rows, wide / LANES, d > 0);
    }
  }
}

// Estimate from a sample how many eighths of a's entries are not zero.
int64_t eighths_filled(Matrix a, int64_t rows, int64_t depth) {
  constexpr uint32_t SAMPLE = 128;
  int nonzero = 0;
  for (uint32_t n = 0; n < SAMPLE; n++) nonzero += a(n * rows / SAMPLE, (n * 2654435769u) * depth >> 32) != 0;
  return 8 * nonzero / SAMPLE;
}

// The fastest kernel depends on the CPU and on where the zeros lie. So the kernels are timed now and then, for each
// shape of product. They all add the same terms in the same order, so the choice changes no finite result.
constexpr std::array KERNELS = {multiply, multiply_sparse<1, LANES == 16 ? 8 : 13>, multiply_sparse<2, LANES == 16 ? 8 : 6>};
constexpr uint64_t TIMED_CALLS = 8 * KERNELS.size(), CALLS_BETWEEN_TRIALS = 4096;

struct Trial {
  uint64_t calls = 0;
  std::array<std::chrono::nanoseconds, KERNELS.size()> shortest;
};

// Return how many eighths of a's entries must be multiplied. That is all 8 if the shape rules out the sparse kernels.
int64_t eighths_to_multiply(Matrix a, int64_t rows, int64_t depth, int64_t columns) {
  return columns >= 4 * LANES && columns % LANES == 0 ? eighths_filled(a, rows, depth) : 8;
}

void multiply_fastest(Matrix a, Matrix b, Matrix c, int64_t rows, int64_t depth, int64_t columns) {
  int64_t filled = eighths_to_multiply(a, rows, depth, columns);
  // In a gradient with respect to the weights, b may be the sparser side. Then compute the transposed product.
  if (a.row_stride == 1 && eighths_to_multiply(b.transposed(), columns, depth, rows) < std::min<int64_t>(filled - 1, 6)) {
    std::unique_ptr<float[]> numbers(new float[rows * columns]);
    Matrix transposed_c{numbers.get(), rows, 1};
    multiply_fastest(b.transposed(), a.transposed(), transposed_c, columns, depth, rows);
    return pack(transposed_c.transposed(), rows, columns, c.data, c.row_stride);
  }
  if (filled == 8) return multiply(a, b, c, rows, depth, columns);
  thread_local std::map<std::array<int64_t, 6>, Trial> trials;
  auto& [calls, shortest] = trials[{rows, depth, columns, a.column_stride, b.column_stride, filled}];
  uint64_t call = calls++ % CALLS_BETWEEN_TRIALS, kernel = call % KERNELS.size();
  if (call >= TIMED_CALLS)
    return KERNELS[std::min_element(shortest.begin(), shortest.end()) - shortest.begin()](a, b, c, rows, depth, columns);
  auto start = std::chrono::steady_clock::now();
  KERNELS[kernel](a, b, c, rows, depth, columns);
  std::chrono::nanoseconds taken = std::chrono::steady_clock::now() - start;
  shortest[kernel] = call == kernel ? taken : std::min(shortest[kernel], taken);
}

struct Stack {  // a stack of matrices, which is a tensor with three dimensions
  float* data;
  int64_t *sizes, *strides;

  explicit Stack(AtenTensorHandle tensor) {
    aoti_torch_get_data_ptr(tensor, reinterpret_cast<void**>(&data));
    aoti_torch_get_sizes(tensor, &sizes);
    aoti_torch_get_strides(tensor, &strides);
  }
  Matrix operator[](int64_t index) const { return {data + index * strides[0], strides[1], strides[2]}; }
};

// Split the stack's rows into THREADS consecutive ranges, however many threads torch allows at the moment.
// Inductor's loops split rows in the same way, so each critic's numbers stay in one core's cache.
void share_rows(Stack a, Stack b, Stack c, int64_t count, int64_t rows, int64_t depth, int64_t columns) {
#pragma omp parallel for if (THREADS > 1)
  for (int thread = 0; thread < THREADS; thread++)
    for (int64_t at = count * rows * thread / THREADS, end = count * rows * (thread + 1) / THREADS; at < end;) {
      int64_t index = at / rows, top = at % rows, band = std::min(rows - top, end - at);
      multiply_fastest(a[index].from(top, 0), b[index], c[index].from(top, 0), band, depth, columns);
      at += band;
    }
}

// Split the depth among the threads, and add up their results. This is for few rows, as in a convolution's gradient,
// where a split by rows would have each thread spend its time packing all of b.
void share_depth(Matrix a, Matrix b, Matrix c, int64_t rows, int64_t depth, int64_t columns) {
  int64_t size = rows * columns;
  std::unique_ptr<float[]> others(new float[(THREADS - 1) * size]);
#pragma omp parallel for
  for (int thread = 0; thread < THREADS; thread++) {
    int64_t start = depth * thread / THREADS, deep = depth * (thread + 1) / THREADS - start;
    Matrix partial_sum = thread ? Matrix{&others[(thread - 1) * size], columns, 1} : c;
    multiply_fastest(a.from(0, start), b.from(start, 0), partial_sum, rows, deep, columns);
  }
  for (int thread = 1; thread < THREADS; thread++)
#pragma omp simd
    for (int64_t i = 0; i < size; i++) c.data[i] += others[(thread - 1) * size + i];
}

struct Rows {  // the rows of a matrix, as bytes. They may overlap.
  const uint8_t* data;
  int64_t count, bytes, pitch;

  bool has(int64_t index) const { return -count <= index && index < count; }
  const uint8_t* operator[](int64_t index) const { return data + (index < 0 ? index + count : index) * pitch; }
};

// Copy the wanted rows. The replay buffer is too large for the cache, so short rows are prefetched well ahead.
void copy_rows(Rows from, const int64_t* wanted, int64_t count, uint8_t* to) {
  constexpr int64_t AHEAD = 12, SHORT = 512;
  for (int64_t i = 0; i < count; i++) {
    if (i + AHEAD < count && from.bytes <= SHORT)
      for (int64_t j = 0; j < from.bytes + 63; j += 64) __builtin_prefetch(from[wanted[i + AHEAD]] + std::min(j, from.bytes - 1));
    std::memcpy(to + i * from.bytes, from[wanted[i]], from.bytes);
  }
}

// Copy the wanted rows of bytes as floats, each of which is first + step * byte.
void scale_rows(Rows from, const int64_t* wanted, int64_t count, float first, float step, float* to) {
  for (int64_t i = 0; i < count; i++, to += from.bytes) {
    const uint8_t* row = from[wanted[i]];
    int64_t j = 0;
#if defined(__AVX2__)  // compilers would widen the bytes one by one
    for (int32_t four; j + 4 <= from.bytes; j += 4) {
      std::memcpy(&four, row + j, sizeof(four));  // GCC before 11.3 has no working _mm_loadu_si32
      _mm_storeu_ps(to + j, first + step * _mm_cvtepi32_ps(_mm_cvtepu8_epi32(_mm_cvtsi32_si128(four))));
    }
#endif
    for (; j < from.bytes; j++) to[j] = first + step * row[j];
  }
}

}  // namespace

// result = left @ right, for two stacks of matrices.
extern "C" AOTITorchError aoti_torch_cpu_product(AtenTensorHandle left, AtenTensorHandle right, AtenTensorHandle* result) {
  Stack a(left), b(right);
  int64_t count = a.sizes[0], rows = a.sizes[1], depth = a.sizes[2], columns = b.sizes[2];
  int64_t sizes[] = {count, rows, columns}, strides[] = {rows * columns, columns, 1};
  if (auto error = aoti_torch_empty_strided(3, sizes, strides, aoti_torch_dtype_float32(), aoti_torch_device_type_cpu(), 0, result))
    return error;
  Stack c(*result);
  if (THREADS > 1 && count == 1 && depth >= 4 * std::max<int64_t>(rows, THREADS))
    share_depth(a[0], b[0], c[0], rows, depth, columns);
  else
    share_rows(a, b, c, count, rows, depth, columns);
  return AOTI_TORCH_SUCCESS;
}

// result = source[index], for a source of floats or bytes. `index` must be contiguous.
// If `ends` is not empty, the source's bytes are scaled to floats: 0 becomes ends[0], and 255 becomes ends[1].
extern "C" AOTITorchError aoti_torch_cpu_windows(AtenTensorHandle source, AtenTensorHandle index, AtenTensorHandle ends, AtenTensorHandle* result) {
  Stack given(source), range(ends);
  int64_t count;
  int32_t type;
  aoti_torch_get_numel(index, &count);
  aoti_torch_get_dtype(source, &type);
  const int64_t width = given.sizes[1], size = aoti_torch_dtype_element_size(type), sizes[] = {count, width}, strides[] = {width, 1};
  if (auto error = aoti_torch_empty_strided(2, sizes, strides, range.sizes[0] ? aoti_torch_dtype_float32() : type, aoti_torch_device_type_cpu(), 0, result))
    return error;
  const Rows from{reinterpret_cast<const uint8_t*>(given.data), given.sizes[0], width * size, given.strides[0] * size};
  const int64_t* wanted = reinterpret_cast<const int64_t*>(Stack(index).data);
  float* to = Stack(*result).data;
  bool outside = false;
#pragma omp parallel for if (THREADS > 1) reduction(| : outside)
  for (int thread = 0; thread < THREADS; thread++) {
    int64_t start = count * thread / THREADS, share = count * (thread + 1) / THREADS - start;
    if (!std::all_of(wanted + start, wanted + start + share, [from](int64_t row) { return from.has(row); }))
      outside = true;
    else if (range.sizes[0])
      scale_rows(from, wanted + start, share, range.data[0], (range.data[1] - range.data[0]) / 255, to + start * width);
    else
      copy_rows(from, wanted + start, share, reinterpret_cast<uint8_t*>(to) + start * from.bytes);
  }
  return outside ? AOTI_TORCH_FAILURE : AOTI_TORCH_SUCCESS;
}
