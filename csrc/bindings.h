// What the parts of the Python module share.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include "formats.h"

namespace kvell {

namespace nb = nanobind;

// NumPy cannot export bfloat16, so it crosses as uint16.
inline DType float_type(nb::dlpack::dtype type) {
  if (type == nb::dtype<float>()) return DType::f32;
  if (type == nb::dlpack::dtype{uint8_t(nb::dlpack::dtype_code::Float), 16, 1}) return DType::f16;
  if (type == nb::dtype<uint16_t>()) return DType::bf16;
  throw nb::type_error("expected float32, float16, or bfloat16 viewed as uint16");
}

void bind_decoder(nb::module_& module);
void bind_ops(nb::module_& module);

}  // namespace kvell
