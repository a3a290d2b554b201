// Compiled once for each instruction set, with EXPERTD_BUILD naming it.
#include "attention.h"
#include "experts.h"

namespace expertd {

const Build EXPERTD_BUILD = {widen_row, normalize, linear, experts, attend, combine};

}  // namespace expertd
