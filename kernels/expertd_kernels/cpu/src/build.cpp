// Compiled once for each instruction set, with EXPERTD_BUILD naming it.
#include "attention.h"
#include "experts.h"
#include "latent.h"
#include "recurrent.h"
#include "selection.h"

namespace expertd {

const Build EXPERTD_BUILD = {widen_row, normalize, linear, experts, attend, attend_latent, select_groups, convolve, scan,
                             activate_all, combine};

}  // namespace expertd
