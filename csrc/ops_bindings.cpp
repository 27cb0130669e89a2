// The native side of kvell.ops.
#include "bindings.h"

namespace kvell {

void bind_ops(nb::module_&) {}

}  // namespace kvell
