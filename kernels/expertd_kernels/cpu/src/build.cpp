// Compiled once for each instruction set, with EXPERTD_BUILD naming it.
#include "attention.h"
#include "experts.h"
#include "fixed_point.h"
#include "latent.h"
#include "recurrent.h"
#include "selection.h"

namespace expertd {

const Build EXPERTD_BUILD = {widen_row, repack, normalize, linear, experts, attend, attend_latent, select_groups, convolve, scan,
                             activate_all, add, combine, narrow_rows, widen_rows, fold, total};

}  // namespace expertd
