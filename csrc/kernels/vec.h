// Sixteen lanes on every instruction set, in as many registers as that takes. Sums across lanes therefore follow one
// tree everywhere, which is what gives different CPUs the same bits.
#pragma once

#include <utility>

#include "isa.h"

namespace kvell {
namespace {

constexpr int kLanes = 16;
constexpr int kRegisterLanes = kRegisterBytes / 4;
constexpr int kParts = kLanes / kRegisterLanes;
constexpr float kInfinity = __builtin_inff();

template <class Part>
struct Lanes {
  Part part[kParts];
  KVELL_INLINE auto operator[](int lane) const { return part[lane / kRegisterLanes][lane % kRegisterLanes]; }
};
using Vec = Lanes<F>;
using Ints = Lanes<I>;

template <class Op, class... Parts>
KVELL_INLINE auto each(Op op, const Lanes<Parts>&... operands) {
  Lanes<decltype(op(operands.part[0]...))> result;
  KVELL_UNROLL
  for (int i = 0; i < kParts; ++i) result.part[i] = op(operands.part[i]...);
  return result;
}

KVELL_INLINE Vec operator+(Vec a, Vec b) {
  return each([](F x, F y) { return x + y; }, a, b);
}
KVELL_INLINE Vec operator-(Vec a, Vec b) {
  return each([](F x, F y) { return x - y; }, a, b);
}
KVELL_INLINE Vec operator*(Vec a, Vec b) {
  return each([](F x, F y) { return x * y; }, a, b);
}
KVELL_INLINE Vec operator/(Vec a, Vec b) {
  return each([](F x, F y) { return x / y; }, a, b);
}
KVELL_INLINE Ints operator+(Ints a, Ints b) {
  return each([](I x, I y) { return x + y; }, a, b);
}
KVELL_INLINE Vec fma(Vec a, Vec b, Vec c) {
  return each([](F x, F y, F z) { return fma(x, y, z); }, a, b, c);
}
KVELL_INLINE Vec max(Vec a, Vec b) {
  return each([](F x, F y) { return max(x, y); }, a, b);
}
KVELL_INLINE Vec min(Vec a, Vec b) {
  return each([](F x, F y) { return min(x, y); }, a, b);
}
KVELL_INLINE Vec abs(Vec a) {
  return each([](F x) { return F(I(x) & 0x7fffffff); }, a);
}
KVELL_INLINE Vec to_floats(Ints a) {
  return each([](I x) { return __builtin_convertvector(x, F); }, a);
}
KVELL_INLINE int min(int a, int b) { return a < b ? a : b; }
KVELL_INLINE int max(int a, int b) { return a > b ? a : b; }

// Subtracting zero keeps every value as it is, -0 included, and compiles to a broadcast.
KVELL_INLINE Vec splat(float value) {
  return each([=](F zero) { return value - zero; }, Vec{});
}
KVELL_INLINE Ints splat(int32_t value) {
  return each([=](I zero) { return value - zero; }, Ints{});
}

KVELL_INLINE F widen(const float* source) { return read<F>(source); }

template <class T>
KVELL_INLINE Vec load(const T* source) {
  Vec result;
  KVELL_UNROLL
  for (int i = 0; i < kParts; ++i) result.part[i] = widen(source + i * kRegisterLanes);
  return result;
}

KVELL_INLINE Ints load_ints(const std::byte* source) {
  Ints result;
  KVELL_UNROLL
  for (int i = 0; i < kParts; ++i) result.part[i] = read<I>(source + i * kRegisterBytes);
  return result;
}

template <class Part>
KVELL_INLINE void store(void* target, Lanes<Part> value) {
  KVELL_UNROLL
  for (int i = 0; i < kParts; ++i) {
    const Part part = value.part[i];
    std::memcpy(static_cast<char*>(target) + i * sizeof part, &part, sizeof part);
  }
}

// Loads the first `count` elements, at most 16, and fills up with zeros.
template <class T>
KVELL_INLINE Vec load_first(const T* source, size_t count) {
  if (count >= kLanes) return load(source);
  T padded[kLanes] = {};
  std::memcpy(padded, source, count * sizeof(T));
  return load(padded);
}

KVELL_INLINE void store_first(float* target, size_t count, Vec value) {
  if (count >= kLanes) return store(target, value);
  float padded[kLanes];
  store(padded, value);
  std::memcpy(target, padded, count * sizeof(float));
}

template <int Distance, size_t... Lane>
KVELL_INLINE F swap_within(F x, std::index_sequence<Lane...>) {
#if defined(__clang__)
  return __builtin_shufflevector(x, x, (Lane ^ Distance)...);
#else
  return __builtin_shuffle(x, I{(Lane ^ Distance)...});
#endif
}

// Lane i takes the value of lane i ^ Distance.
template <int Distance>
KVELL_INLINE Vec swap(Vec x) {
  Vec result;
  KVELL_UNROLL
  for (int i = 0; i < kParts; ++i) {
    if constexpr (Distance >= kRegisterLanes) {
      result.part[i] = x.part[i ^ (Distance / kRegisterLanes)];
    } else {
      result.part[i] = swap_within<Distance>(x.part[i], std::make_index_sequence<kRegisterLanes>());
    }
  }
  return result;
}

// Every lane gets the sum, or the maximum, of its run of Width lanes.
template <int Width = kLanes>
KVELL_INLINE Vec sum_across(Vec x) {
  if constexpr (Width == 1) {
    return x;
  } else {
    return sum_across<Width / 2>(x + swap<Width / 2>(x));
  }
}

template <int Width = kLanes>
KVELL_INLINE Vec max_across(Vec x) {
  if constexpr (Width == 1) {
    return x;
  } else {
    return max_across<Width / 2>(max(x, swap<Width / 2>(x)));
  }
}

constexpr float kLaneNumbers[kLanes] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};

KVELL_INLINE Vec keep_first(Vec x, int count, float filler) {
  return each([=](F value, F lane) { return lane < float(count) ? value : filler - F{}; }, x, load(kLaneNumbers));
}

// Adding this rounds a float below 2^22 to an integer, which then stands in the low bits in two's complement.
constexpr float kRounder = 0x1.8p23f;

// exp(x) for x <= 88, within 3 ulp. Exactly 0 below -69, which keeps masked scores out and products normal.
KVELL_INLINE Vec exp(Vec x) {
  const Vec shifted = fma(x, splat(0x1.715476p0f), splat(kRounder)), n = shifted - splat(kRounder);
  const Vec r = fma(n, splat(-0x1.7f7d1cp-20f), fma(n, splat(-0x1.62e4p-1f), x));  // x - n ln 2, in two steps
  Vec series = fma(r, splat(0x1.0fa77cp-7f), splat(0x1.573b4cp-5f));
  series = fma(r, series, splat(0x1.555a7p-3f));
  series = fma(r, series, splat(0x1.fffdc2p-2f));
  series = fma(r, series, splat(0x1.fffff6p-1f));
  series = fma(r, series, splat(1.0f));
  return each([](F value, F power, F input) { return input < -69.0f ? F{} : F(U(value) + (U(power) << 23)); }, series,
              shifted, x);
}

// Calls body.template operator()<count>(), so that the number of rows is known at compile time.
template <int Most, class Body>
KVELL_INLINE void with_constant(int count, Body body) {
  if constexpr (Most > 1) {
    if (count < Most) return with_constant<Most - 1>(count, body);
  }
  body.template operator()<Most>();
}

template <class Body>
KVELL_INLINE void with_type(DType type, Body body) {
  if (type == DType::f32) return body(float{});
  if (type == DType::f16) return body(Half{});
  body(BFloat{});
}

}  // namespace
}  // namespace kvell
