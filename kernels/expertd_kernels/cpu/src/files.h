// Reading weights that are not in memory.
#pragma once

#include <cstdint>

namespace expertd {

// Fills `to` or throws, and returns the nanoseconds that it took.
int64_t read_exactly(int fd, int64_t offset, int64_t bytes, char* to);

}  // namespace expertd
