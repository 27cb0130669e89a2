// The search behind the n-gram drafter.
#pragma once

#include <cstdint>
#include <span>

namespace kvell {

struct Repeat {
  size_t end, length;  // tokens [end - length, end) equal the last `length`
};

// The longest earlier occurrence of the sequence's end, counting up to `longest` tokens; of equals, the latest.
inline Repeat find_repeat(std::span<const int32_t> tokens, size_t longest) {
  Repeat best{0, 0};
  for (size_t end = tokens.empty() ? 0 : tokens.size() - 1; end > best.length && best.length < longest; --end) {
    size_t length = 0;
    while (length < end && length < longest && tokens[end - 1 - length] == tokens[tokens.size() - 1 - length]) ++length;
    if (length > best.length) best = {end, length};
  }
  return best;
}

}  // namespace kvell
